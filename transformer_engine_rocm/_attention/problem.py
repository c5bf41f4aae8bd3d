"""The one description of an attention call that every backend receives."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._base.internals import are_transforms_active, is_in_dual_level
from .._base.tracing import is_eager

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MAX_FUSED_HEAD_DIM = 576
FUSED_BACKENDS = ("ck", "ck-v3", "ck-v2", "aotriton")
BACKENDS = (*FUSED_BACKENDS, "flash", "unfused")
# Transformer Engine's one value for both versions, between which their flags still choose.
CK_BY_FLAGS = "ck-by-flags"
# Whichever fused backend the flags choose, whatever NVTE_FUSED_ATTN says.
ANY_FUSED = "fused"

# Values of NVTEAttnDropoutFamily. A forward that cannot tell its backward which mask it drew keeps
# to one that both know beforehand.
ANY_FAMILY, NATIVE_FAMILY, CK_FAMILY = 0, 1, 2

# The batch, head and row axes of each format. Packed rows have no batch axis.
AXES = {"sbhd": (1, 2, 0), "bshd": (0, 2, 1), "bhsd": (0, 1, 2), "thd": (-1, 1, 0)}

Booleans: TypeAlias = Annotated[Tensor | None, torch.bool]
Integers: TypeAlias = Annotated[Tensor | None, torch.int32]
Floats: TypeAlias = Annotated[Tensor | None, torch.float32]


class Problem(NamedTuple):
    """Checked arguments. Its fields mean what those of `NVTEAttnProblem` in attention.h mean.

    The binding hands every field to the selector. Whatever else runs calls refuses one that sets a
    field which its `Takes` does not name.
    """

    # Tensors that may need a gradient.
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    softmax_offset: Floats = None  # [h]

    # Other tensors.
    mask: Booleans = None
    mask_tiles: Integers = None  # A BlockMask, as the two parts of `tiled_mask`
    mask_patterns: Integers = None
    padding_q: Booleans = None  # [b or 1, 1, 1, rows]
    padding_kv: Booleans = None
    cu_seqlens_q: Integers = None
    cu_seqlens_kv: Integers = None
    cu_seqlens_q_padded: Integers = None
    cu_seqlens_kv_padded: Integers = None
    alibi_slopes: Floats = None  # [b or 1, h]
    rng_state: Annotated[Tensor | None, torch.int64] = None
    # [b, pages]. With it, the batch axis of k and v counts pages, and max_seqlen_kv is set.
    page_table: Integers = None
    # FP8 operands. With them, q, k and v only give the dtype and take the gradients.
    q8: Tensor | None = None
    k8: Tensor | None = None
    v8: Tensor | None = None
    q_descale: Floats = None  # [b, h]
    k_descale: Floats = None
    v_descale: Floats = None

    # Settings.
    q_format: str = "bhsd"
    kv_format: str = "bhsd"
    batch: int = 1
    max_seqlen_q: int | None = None  # Of a packed side, if known.
    max_seqlen_kv: int | None = None
    window_left: int = -1
    window_right: int = -1
    bottom_right: bool = False
    scale: float = 1.0
    softcap: float = 0.0
    bias_type: str = "no_bias"
    softmax_type: str = "vanilla"
    dropout: float = 0.0
    backend: str | None = None
    needs_backward: bool = False
    merge_heads: bool = False  # The output's last axis is h * dv.
    wants_lse: bool = False
    wants_row_max: bool = False
    dropout_family: int = ANY_FAMILY
    deterministic: bool = False  # For this call, whatever PyTorch's mode and the flags say.
    d_out_format: str | None = None  # "e4m3" or "e5m2" if the backward is in FP8 too


Layout: TypeAlias = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # With shape and strides


@dataclasses.dataclass(frozen=True, slots=True)
class Memory:
    """What `recall` keeps of a call."""

    pick_tensors: Callable[[tuple[Any, ...]], tuple[Any, ...]]  # The fields up to the last tensor
    other_fields: tuple[Any, ...]
    gpu: int  # -1 for the CPU
    out: Layout
    statistics: Layout
    fp8_refusals: dict[object, str] = dataclasses.field(default_factory=dict)


class Recalled(Problem):
    """An eager call like an earlier one. What `_replace` makes of it is a plain `Problem`."""

    memory: Memory
    _make = Problem._make  # type: ignore[assignment]


DIFFERENTIABLE_COUNT = Problem._fields.index("softmax_offset") + 1
TENSOR_COUNT = Problem._fields.index("q_format")

# The output, and the log-sum-exp and the row maxima if wanted: fp32 [b, h, s], or [1, h, t].
Result: TypeAlias = tuple[Tensor, Tensor | None, Tensor | None]


def problem_of(fields: Any) -> Problem:
    """`Problem(*fields)`, in a tenth of the time."""
    return Problem(*fields) if torch.compiler.is_compiling() else tuple.__new__(Problem, fields)


def is_eager_call(problem: Problem) -> bool:
    return type(problem) is Recalled or is_eager(*problem[:TENSOR_COUNT])


def has_tangents(problem: Problem) -> bool:
    """Whether the call is differentiated in forward mode. A transform may hide its tangents."""
    return is_in_dual_level() and (are_transforms_active() or any(map(_has_tangent, problem)))


def _has_tangent(field: object) -> bool:
    unpack: Any = forward_ad.unpack_dual
    return isinstance(field, Tensor) and unpack(field).tangent is not None


def is_too_wide_to_fuse(problem: Problem) -> bool:
    return problem.q.shape[-1] > MAX_FUSED_HEAD_DIM or problem.v.shape[-1] > MAX_FUSED_HEAD_DIM


def head_count(tensor: Tensor, tensor_format: str) -> int:
    return tensor.shape[AXES[tensor_format][1]]


def row_count(tensor: Tensor, tensor_format: str) -> int:
    return tensor.shape[AXES[tensor_format][2]]
