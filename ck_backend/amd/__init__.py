"""The adapters for AMD's kernels."""
