"""The backends that are made of PyTorch's operators."""
