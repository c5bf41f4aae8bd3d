"""The Triton kernels of the layers around attention, and their builder."""
