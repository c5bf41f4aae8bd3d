"""Every format and kind of padding as [batch, head, row, channel], for PyTorch's own operators."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.checks import check_shape, check_tensor
from .._base.tracing import is_eager
from .._base.value_checks import assert_on_device
from .problem import AXES, Problem, row_count


class Side(NamedTuple):
    """Where the query or the key tokens lie. The leading axis of a tensor may broadcast."""

    tensor_format: str
    rows: int
    is_token: Tensor | None  # [b, s]; None if every row is one.
    position: Tensor  # [b, s], counted from the sequence's first token
    length: Tensor  # [b, 1], to the last token
    source: Tensor | None = None  # [b, s]: the packed row, or `rows` for padding

    def gather(self, tensor: Tensor) -> Tensor:
        """The tensor as [b, h, s, d], with zeros for padding."""
        if self.source is None:
            tensor = tensor.permute(*AXES[self.tensor_format], 3)
            return self._fill_padding(tensor, 0.0)
        tensor = torch.cat([tensor, tensor.new_zeros((1, *tensor.shape[1:]))])
        selected = tensor.index_select(0, self.source.flatten())
        return selected.view(*self.source.shape, *tensor.shape[1:]).transpose(1, 2)

    def scatter(self, tensor: Tensor) -> Tensor:
        """A [b, h, s, d] tensor in this side's format, with zeros wherever there is no token."""
        tensor = self._fill_padding(tensor, 0.0)
        if self.source is None:
            return tensor.movedim((0, 1, 2), AXES[self.tensor_format])
        return self._pack(tensor, self.source, tensor.new_zeros(()))

    def scatter_statistic(self, values: Tensor, fill: Tensor) -> Tensor:
        """[b, h, s, 1] values as a row statistic, with `fill` [h, 1, 1] where there is no token."""
        values = self._fill_padding(values, fill)
        if self.source is None:
            return values[..., 0]
        return self._pack(values, self.source, fill[:, 0]).permute(2, 1, 0)

    def _fill_padding(self, tensor: Tensor, fill: Tensor | float) -> Tensor:
        if self.is_token is None:
            return tensor
        return torch.where(self.is_token[:, None, :, None], tensor, fill)

    def _pack(self, tensor: Tensor, source: Tensor, fill: Tensor) -> Tensor:
        packed = fill.expand(self.rows + 1, tensor.shape[1], tensor.shape[3])
        tokens = tensor.transpose(1, 2).flatten(0, 1)
        return packed.index_copy(0, source.flatten(), tokens)[: self.rows]


def locate(problem: Problem) -> tuple[Side, Side]:
    """The query side and the key side. Packed ones must have their longest length."""
    return _side(problem, "q"), _side(problem, "kv")


def _given(problem: Problem, side: str) -> tuple[Any, ...]:
    """The tensor of side "q" or "kv", its format, both of its offsets and its longest length."""
    fields = side[0], f"{side}_format", f"cu_seqlens_{side}", f"cu_seqlens_{side}_padded"
    return tuple(getattr(problem, field) for field in (*fields, f"max_seqlen_{side}"))


def _side(problem: Problem, side: str) -> Side:
    tensor, tensor_format, cu_seqlens, cu_seqlens_padded, longest = _given(problem, side)
    padding = getattr(problem, f"padding_{side}")
    rows = row_count(tensor, tensor_format)
    index = torch.arange(rows if longest is None else longest, device=tensor.device)[None]
    if padding is not None:
        is_token = ~padding[:, 0, 0]
        tokens_so_far = is_token.cumsum(1)
        tokens_from_here = is_token.sum(1, keepdim=True) - tokens_so_far + is_token
        first = (tokens_so_far == 0).sum(1, keepdim=True)
        length = ((tokens_so_far > 0) & (tokens_from_here > 0)).sum(1, keepdim=True)
        return Side(tensor_format, rows, is_token, index - first, length)
    if cu_seqlens is None:
        return Side(tensor_format, rows, None, index, index.new_full((1, 1), rows))

    length = (cu_seqlens[1:] - cu_seqlens[:-1])[:, None]
    is_token = index < length
    if tensor_format != "thd":
        require_lengths("cu_seqlens", cu_seqlens, None, rows)
        return Side(tensor_format, rows, is_token, index, length)
    starts = cu_seqlens if cu_seqlens_padded is None else cu_seqlens_padded
    require_lengths("cu_seqlens", cu_seqlens, starts, rows, longest)
    source = torch.where(is_token, starts[:-1, None] + index, rows).clamp(0, rows)
    return Side(tensor_format, rows, is_token, index, length, source)


def check_offsets(name: str, offsets: Tensor, like: Tensor, batch: int) -> None:
    check_tensor(name, offsets, like, (torch.int32,))
    check_shape(name, offsets, (batch + 1,), "batch size + 1")


def require_lengths(
    name: str, cu_seqlens: Tensor, starts: Tensor | None, rows: int, longest: int | None = None
) -> None:
    """The kernels' check, which never waits for a GPU. `starts` are those of a packed side."""
    lengths = cu_seqlens.long().diff()
    fits = (
        (cu_seqlens[:-1] >= 0)
        & (lengths >= 0)
        & (lengths <= (rows if longest is None else longest))
    )
    if starts is not None:
        fits &= (starts[:-1] >= 0) & (starts[1:] <= rows) & (lengths <= starts.long().diff())
    message = f"{name} must rise, and fit max_seqlen and the tensors"
    if not (fits.is_cpu and is_eager(fits)):
        assert_on_device(fits, message)
    elif not fits.all():
        raise ValueError(f"{message}, but is {cu_seqlens}")


def inspect_lengths(problem: Problem, validate: bool) -> Problem:
    """Reads the lengths on the host, to validate them and to fill in a missing longest length."""
    measured: dict[str, Any] = {}
    for side in ("q", "kv"):
        tensor, tensor_format, cu_seqlens, padded, longest = _given(problem, side)
        packed = tensor_format == "thd"
        if cu_seqlens is None or not (validate or (packed and longest is None)):
            continue
        offsets = cu_seqlens.cpu().long()
        lengths = offsets.diff()
        actual = int(lengths.max()) if len(lengths) else 0
        is_paged = side == "kv" and problem.page_table is not None
        rows = longest if is_paged else row_count(tensor, tensor_format)
        limit = rows if longest is None else longest
        if offsets[0] < 0 or (lengths < 0).any():
            raise ValueError(f"cu_seqlens_{side} is {offsets}; expected rising offsets")
        if actual > limit:
            source = "the tensor's rows" if longest is None else f"max_seqlen_{side}"
            raise ValueError(
                f"cu_seqlens_{side} has a sequence of {actual} tokens; "
                f"expected at most {limit}, {source}"
            )
        if packed:
            starts = offsets if padded is None else padded.cpu().long()
            if starts[0] < 0 or starts[-1] > rows or (starts.diff() < lengths).any():
                name = f"cu_seqlens_{side}" + ("" if padded is None else "_padded")
                raise ValueError(
                    f"{name} is {starts}; expected room for each sequence within {rows} rows"
                )
            measured[f"max_seqlen_{side}"] = actual if longest is None else longest
    return problem._replace(**measured)
