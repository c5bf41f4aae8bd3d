"""The Triton kernels.

A program owns one tile of queries or of keys, held on the rows of every score tile, and streams
the other side's tiles past it. `IMAGE` is the `aotriton.image.Image` being compiled.
"""
