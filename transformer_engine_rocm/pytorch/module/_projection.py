"""One matrix product whose weight may be stored as several parameters."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

from ..._base.checks import check_integer, check_option
from ..._base.extra_state import Layout
from ..._base.initialisers import InitMethod
from ..._ops import chain
from ..._ops.chain import Results, Source
from ..distributed._tensor_parallel import Sharding
from ._checks import check_init_methods, check_input, check_same_device
from ._products import MultiplyingModule

ParametersSplit = Sequence[str] | Mapping[str, int] | None
Outputs = torch.Tensor | tuple[torch.Tensor, ...]


class Interleaving(NamedTuple):
    """Output features stored as `groups` repeats of parts with the given sizes."""

    groups: int
    sizes: tuple[int, ...]

    def undo(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        """Gathers each part from all groups, in one copy: QKV QKV becomes QQ KK VV."""
        pieces = tensor.split_with_sizes(self.sizes * self.groups, dim)
        parts = len(self.sizes)
        return torch.cat([piece for part in range(parts) for piece in pieces[part::parts]], dim)


def pack_outputs(out: torch.Tensor, *extras: torch.Tensor | None) -> Outputs:
    """`out` alone, or a tuple with the extras that are present."""
    present = [extra for extra in extras if extra is not None]
    return (out, *present) if present else out


def _rows_by_prefix(split: ParametersSplit, out_features: int) -> dict[str, int]:
    if split is None:
        return {"": out_features}
    if isinstance(split, str) or not all(isinstance(name, str) for name in split):
        raise TypeError(f"parameters_split is {split!r}; expected names, or a dict of their sizes")
    if not isinstance(split, Mapping):
        split = {name: out_features // len(split) for name in split}
    rows = {name.rstrip("_") + "_": size for name, size in split.items()}
    if sum(rows.values()) != out_features or min(rows.values()) < 1:
        raise ValueError(
            f"parameters_split gives the sizes {dict(split)}; expected positive sizes that add up "
            f"to out_features, {out_features}"
        )
    return rows


class ProjectingModule(MultiplyingModule):
    """A layer that ends with x W.T + b and holds W and b itself."""

    _head_layout = Layout()  # How attention reads the output's features

    def _layout(self) -> Layout:
        return self._head_layout

    def _add_projection(
        self,
        in_features: int,
        out_features: int,
        init_method: InitMethod | None,
        bias: bool,
        return_bias: bool,
        parallel_mode: str | None,
        parameters_split: ParametersSplit,
        parts: Sequence[int] | None,
    ) -> None:
        """`parts` are the sizes of the runs of a single weight's rows that are split one by one."""
        check_integer("in_features", in_features, 1)
        check_integer("out_features", out_features, 1)
        if parallel_mode is not None:
            check_option("parallel_mode", parallel_mode, ("column", "row"))
        check_init_methods(init_method=init_method)
        self.parallel_mode = parallel_mode
        self.in_features, self.out_features = in_features, out_features
        if parallel_mode == "row":
            self.in_features = self._share_of("in_features", in_features)
        elif parallel_mode == "column":
            self.out_features = self._share_of("out_features", out_features)
        self.use_bias = bias
        self.return_bias = return_bias
        rows = _rows_by_prefix(parameters_split, out_features)
        if self.fuse_wgrad_accumulation and len(rows) > 1:
            raise ValueError(
                "fuse_wgrad_accumulation came with a weight in several parameters; expected one: "
                "no parameters_split, or fuse_qkv_params=True"
            )
        self.weight_names = [prefix + "weight" for prefix in rows]
        self.bias_names = [prefix + "bias" for prefix in rows]
        by_rows: dict[str, Sharding] = {}
        if parallel_mode == "column":
            for prefix, size in rows.items():
                sizes = [self._share_of("a size in parameters_split", n) for n in parts or [size]]
                rows[prefix], by_rows[prefix] = sum(sizes), Sharding(0, tuple(sizes))
        by_columns = Sharding(1, (self.in_features,)) if parallel_mode == "row" else None
        for prefix, size in rows.items():
            sharding = by_rows.get(prefix, by_columns)
            self._add_weight(prefix + "weight", (size, self.in_features), init_method, sharding)
        for prefix, size in rows.items():
            self._add_bias(prefix + "bias", (size,), bias, by_rows.get(prefix))

    def _joined(self, names: list[str], is_split: bool) -> torch.Tensor:
        parts: list[torch.Tensor] = [getattr(self, name) for name in names]
        if self.sequence_parallel and not is_split:
            parts = [self._shared(part) for part in parts]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def _project(
        self,
        source: Source,
        interleaving: Interleaving | None,
        is_first_microbatch: bool | None,
        return_bias: bool,
    ) -> tuple[Results, torch.Tensor | None]:
        """The product, with `interleaving` undone, and the bias if `return_bias` is set."""
        inp, mode = source.x, self.parallel_mode
        weight = self._joined(self.weight_names, mode is not None)
        bias = self._joined(self.bias_names, mode == "column") if self.use_bias else None
        check_input("inp", inp, (self.in_features,))
        check_same_device("inp", inp, weight)
        method = self._method(weight, is_first_microbatch)
        if method.main_grad is not None and weight is not getattr(self, self.weight_names[0]):
            raise ValueError(
                "fuse_wgrad_accumulation came with sequence_parallel and no parallel_mode; "
                "expected weight.sequence_parallel = True, and a trainer that sums its main_grad"
            )
        added = None if return_bias else bias
        if interleaving is not None:
            # Copy whichever is smaller. A compiled graph serves every length, so it does not ask.
            is_short = not torch.compiler.is_compiling() and inp.numel() < self.in_features**2
            keeps_cast = method.fp8 is not None and is_first_microbatch is not None
            if not (is_short or keeps_cast or method.main_grad is not None):
                added = None if added is None else interleaving.undo(added, 0)
                weight, interleaving = interleaving.undo(weight, 0), None
        product = self._product(inp, weight, added, mode, method)
        out, normalized, total = chain.run(source, product)
        if mode == "row":
            out = self._finish(out, added)
        if interleaving is not None:
            out = interleaving.undo(out, -1)
        return Results(out, normalized, total), self._bias_for(out, bias) if return_bias else None

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.use_bias}"
