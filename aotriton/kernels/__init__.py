"""The Triton kernels.

A program owns one tile of queries or of keys, held on the rows of every score tile, and streams
the other side's tiles past it. `IMAGE` is the `aotriton.image.Image` being compiled.
"""

# Listed apart from the compiler, so that a new kernel rebuilds no other.
_KERNELS_IN = {
    "forward": ("attn_fwd",),
    "decode": ("attn_decode", "combine_splits"),
    "statistics": ("bwd_preprocess", "bwd_dsink"),
    "backward": ("bwd_dkdv", "bwd_dq", "bwd_dbias"),
    "saturation": ("find_saturation", "mend_saturation"),
    "describe": ("describe_sequences",),
    "dropout": ("dropout_mask",),
    "mask_passes": ("classify_mask", "list_mask_tiles"),
    "fp8_forward": ("fp8_fwd",),
    "fp8_backward": ("fp8_preprocess", "fp8_dkdv", "fp8_dq"),
    "fp8_cast": ("fp8_peaks", "fp8_descales", "fp8_cast"),
}
MODULE_OF = {name: f"{__name__}.{file}" for file, names in _KERNELS_IN.items() for name in names}
