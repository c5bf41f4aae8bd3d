"""The binding of the C++ library. Internal: it trusts its caller with dtypes and devices,
and to pass no negated view.

A tensor is anything with `shape`, `stride()` and `data_ptr()`. `direction` is 0 for the forward,
whose buffers are (out, statistics), and 1 for the backward, whose buffers go on with
(d_out, d_statistics, dq, dk, dv, d_bias, d_softmax_offset).

`statistics` is fp32 [planes, b, h, s]. Its planes are the log-sum-exp, its residual, and the row
maxima if wanted. If a plane for every four channels of V follows, from an even one on, their memory
is the output's residual: int8 [b, h, s, dv rounded up to 4].
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from torch import Tensor

from ._attention import Problem

# NVTEDType, GPU index or -1, stream, CPU threads, deterministic, TF32 allowed
# An FP8 call appends its _Fp8: the family, the NVTEDTypes of q, k and v and of d_out, and the four
# descales, which may be None in a question.
_Context: TypeAlias = tuple[int, int, int, int, bool, bool, *tuple[Any, ...]]

_Table: TypeAlias = tuple[
    bytes, bool, bool, str, list[tuple[str, str]], dict[str, str], dict[str, int]
]

FLAG_NAMES: tuple[str, ...]
KERNEL_SET: int  # Of common/core/added_kernels.h

class NoBackendError(ValueError): ...

def run(
    problem: Problem,
    direction: int,
    buffers: tuple[object, ...],
    context: _Context,
    allocate_workspace: Callable[[Tensor, int], Tensor],
    /,
) -> tuple[str, str, int, Mapping[str, int]]:
    """Runs one pass and returns its backend, its kernel, its dropout family and `flags()`."""

def signature(arguments: tuple[object, ...], /) -> tuple[Any, ...] | None:
    """Bytes that spell out the arguments, then None, and then the distinct tensors among them.

    They have each number and string with its type, in tuples and dicts too. Of a tensor there is
    its shape, dtype, device and `requires_grad`, and where else it is given. The result is None if
    an argument is anything else, such as a subclass or a negated view, or a tensor of one element,
    which may be read as a number.
    """

def explain(
    problem: Problem, direction: int, buffers: tuple[object, ...], context: _Context, /
) -> tuple[list[tuple[str, bool, str, str]], int, tuple[str, bytes, str]]:
    """Each fused backend's name, whether it is chosen, its kernel, and its reasons, one a line.

    After them comes the chosen backend's dropout family, and the fields of `NVTEAttnOrder`.
    """

def dropout_mask(problem: Problem, keep: Tensor, context: _Context, kernel: str, /) -> None:
    """`kernel` is the name of the one that drew the mask, or empty."""

def cast_to_fp8(
    problem: Problem,
    target: Tensor,
    context: _Context,
    allocate_workspace: Callable[[Tensor, int], Tensor],
    /,
) -> None:
    """Casts the problem's q to the context's FP8 dtype of q, and writes its descale of q."""

def fp8_family(context: _Context, /) -> int: ...
def tables(context: _Context, /) -> tuple[str, str, list[_Table]]:
    """The context's device and its tables, read anew, as `_commands/tables.py` names them."""

def layer_image(image: str, context: _Context, /) -> tuple[int, int, int, int] | None:
    """The GPU's multiprocessors and the image's threads, rows and columns, if it can run there."""

def launch_layer(
    image: str, programs: int, arguments: tuple[object, ...], context: _Context, /
) -> None:
    """The arguments are the kernel's, in `common/layers/images/`. None is a null pointer."""

def capture_id(stream: int, /) -> int:
    """Tells the graph that the stream is being captured into from every other in the process."""

def flags() -> Mapping[str, int]:
    """The switches and `NVTE_DEBUG_LEVEL` by name, as they are now. Raises if any flag is bad.

    `NVTE_FP8_DPA_BWD` is there only if it is set.
    """

def environment() -> bytes:
    """The entries that the library reads, each ending in a zero byte; faster than `os.environ`."""
