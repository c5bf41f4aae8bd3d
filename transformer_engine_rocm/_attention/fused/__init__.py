"""The kernels behind the C++ selector."""
