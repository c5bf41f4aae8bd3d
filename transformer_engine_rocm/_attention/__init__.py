"""The attention engine. Everything outside it enters through these names."""
# ruff: noqa: F401

from .arguments import SOFTMAX_TYPES, autocast_input, check_softcap, describe
from .explanation import Explanation
from .fp8 import attend_in_fp8, explain_in_fp8, warn_of_16_bits
from .function import attention
from .fused.cast import cast_to_fp8
from .fused.dropout import dropout_mask, dropout_state
from .fused.launch import (
    BACKWARD,
    FORWARD,
    allocate_gradients,
    allocate_outputs,
    call_context,
    first_residual_plane,
    output_shapes,
)
from .fused.passes import check_saved, run_pass
from .fused.selector import Placeholder, fused_refusals
from .masks import WIDEST_WINDOW, parse_mask_type, resolve_window
from .needs import Takes
from .padding import AttentionMask
from .pages import check_pages, gather_pages, pages_in_use, stand_in, with_pages, without_pages
from .plain.unfused import BYTES_PER_PAIR, default_slopes
from .problem import (
    ANY_FUSED,
    AXES,
    BACKENDS,
    CK_BY_FLAGS,
    DTYPES,
    FUSED_BACKENDS,
    NATIVE_FAMILY,
    Problem,
    Result,
    head_count,
    row_count,
)
from .recall import recall
from .record import AttentionCall, record_attention
from .route import attend, explain, max_logit, probabilities
from .sequences import inspect_lengths
