"""The layers' arithmetic besides attention: tensors in, tensors out."""
