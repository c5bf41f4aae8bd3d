"""Triton attention kernels and the tools that compile them into images. Build time only."""
