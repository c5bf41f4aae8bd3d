"""Arguments and flags that Transformer Engine, or Transformers, reads otherwise than we do."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._attention import ANY_FUSED, Problem, parse_mask_type
from ..._base.extension import native
from ..._base.internals import run_at_trace_time
from ..._base.tracing import is_eager
from ..._base.value_checks import assert_on_device
from ...common import _upstream

_T = TypeVar("_T")
_Offsets = tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]
_FOREIGN = (
    "Transformers' masks mark what to attend to, and Transformer Engine ignores them under this "
    "attn_mask_type. Here a mask is applied, and True hides. Pass None, or start the program with "
    "`python -m transformer_engine_rocm run`"
)


def read_by_upstream(
    attn_mask_type: str, qkv_format: str, mask: Any, cu_seqlens: _Offsets
) -> tuple[Any, _Offsets]:
    """The mask and the lengths, without those that Transformer Engine would ignore."""
    mask_type, is_packed = parse_mask_type(attn_mask_type), qkv_format == "thd"
    reads_mask = mask_type.name == "arbitrary" or (mask_type.padding and not is_packed)
    if not reads_mask and isinstance(mask, (Tensor, tuple, list)):
        mask = None
    return mask, cu_seqlens if mask_type.padding or is_packed else (None, None, None, None)


def refuse_foreign_mask(attn_mask_type: str, qkv_format: str, mask: Any, q: Any) -> None:
    """Raises for a mask of Transformers', where Transformer Engine lets programs forward one."""
    mask_type = parse_mask_type(attn_mask_type)
    if mask_type.padding or mask_type.name == "arbitrary":
        return
    if not (isinstance(mask, Tensor) and isinstance(q, Tensor) and q.ndim == len(qkv_format) == 4):
        return
    if mask.dtype != torch.bool:
        raise TypeError(f"attention_mask has dtype {mask.dtype}; expected torch.bool. {_FOREIGN}")
    batch, rows = q.shape[qkv_format.index("b")], q.shape[qkv_format.index("s")]
    if mask.ndim == 2 and mask.shape[0] == batch != rows == mask.shape[1]:
        raise ValueError(
            f"attention_mask has shape {list(mask.shape)}, like a tokenizer's; expected "
            f"[{batch}, 1, 1, {rows}] to hide keys. {_FOREIGN}"
        )
    if mask_type.causal and mask.ndim >= 2 and mask.shape[-2] == mask.shape[-1] > 1:
        message = f"attention_mask marks the pairs that a causal mask shows. {_FOREIGN}"
        is_inverted = _is_inverted(mask)
        if not (mask.is_cpu and is_eager(mask)):
            assert_on_device(~is_inverted, message)
        elif is_inverted:
            raise ValueError(message)


def _is_inverted(mask: Tensor) -> Tensor:
    """Whether it marks two neighbours and the pair between them, but no later key.

    Of the later keys only the next and the last are looked at, so as not to read the whole mask.
    """
    own, previous, following = (mask.diagonal(offset, -2, -1) for offset in (0, -1, 1))
    neighbours = own[..., :-1] & own[..., 1:] & previous
    return neighbours.any() & ~(following | mask[..., :-1, -1]).any()


def as_flash_attn(attend: Callable[[Problem], _T], problem: Problem) -> _T:
    """Where upstream's flags allow only the flash-attn package, our fused backends stand for it."""
    if _upstream.is_expected and problem.backend is None and _allows_only_flash():
        problem = problem._replace(backend=ANY_FUSED)
    return attend(problem)


@run_at_trace_time
def _allows_only_flash() -> bool:
    flags = native.flags()
    others = flags["NVTE_FUSED_ATTN"] or flags["NVTE_UNFUSED_ATTN"]
    return bool(flags["NVTE_FLASH_ATTN"]) and not others
