"""The `_extra_state` entry of Transformer Engine's checkpoints, where ours record their layout.

The record is the shape of a tensor with no elements. Transformer Engine skips such a tensor, and
every cast, copy and file format keeps its shape. FP8 scales are an attribute of that tensor, since
upstream and Megatron would unpickle any elements.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .stored_tensor import StoredTensor

KEY = "_extra_state"
SCALES = "fp8_scales"


class Layout(NamedTuple):
    """What a module's stored tensors mean, beyond their shapes; None where it does not say.

    The order of the fields is that of stored records, so new ones go last.
    """

    tp_size: int | None = None
    tp_rank: int | None = None
    zero_centered_gamma: int | None = None
    kv_channels: int | None = None
    qkv_weight_interleaved: int | None = None
    rotary_pos_interleaved: int | None = None

    @classmethod
    def from_shape(cls, shape: Sequence[int]) -> Self:
        return cls(*(size - 1 if size else None for size in shape[1 : 1 + len(cls._fields)]))

    @classmethod
    def read(cls, record: object) -> Self:
        """Nothing is known from upstream's entry: pickled FP8 scales, which are unsafe to open."""
        return cls.from_shape(record.shape) if _is_record(record) else cls()  # type: ignore[attr-defined]

    def record(self) -> Tensor:
        sizes = [] if self == Layout() else [0 if each is None else int(each) + 1 for each in self]
        return torch.empty(0, *sizes, dtype=torch.uint8, device="cpu")

    def conflict(self, name: str, stored: Self) -> str | None:
        """Why tensors in the `stored` layout would compute something else in this one."""
        for option, own, other in zip(self._fields, self, stored, strict=True):
            if not option.startswith("tp_") and None not in (own, other) and own != other:
                kind = int if option == "kv_channels" else bool
                return (
                    f"{name} says that the weights were saved with {option}={kind(other or 0)}; "
                    f"expected {kind(own or 0)}, as in this module. Build it with the saved "
                    "value, or convert the weights and delete that entry."
                )
        return None


def _is_record(value: object) -> bool:
    return isinstance(value, Tensor) and value.shape[:1] == (0,)


def with_share(record: Any, tp_size: int | None, tp_rank: int | None) -> Any:
    """The record, saying whose share the weights beside it are."""
    if not _is_record(record):
        return record
    layout = Layout.read(record)._replace(tp_size=tp_size, tp_rank=tp_rank)
    return _Record.of(layout.record(), **_scales_of(record))


def _scales_of(holder: object) -> dict[str, Any]:
    return {SCALES: getattr(holder, SCALES)} if hasattr(holder, SCALES) else {}


class _Record(StoredTensor):
    """A distributed checkpoint lists it with the size [0], the only one that upstream would load,
    and has the true shape and the scales as notes on its one chunk."""

    def plain(self) -> Tensor:
        tensor = super().plain()
        vars(tensor).update(_scales_of(self))
        return tensor

    def check_stored(self, name: str, stored: Any) -> None:
        for chunk in stored.chunks:
            layout = Layout.from_shape(getattr(chunk, "layout", chunk.sizes))
            if conflict := Layout.read(self).conflict(name, layout):
                raise ValueError(conflict)
            vars(self).pop(SCALES, None)
            vars(self).update(_scales_of(chunk))

    def __create_chunk_list__(self) -> list[Any]:
        return []

    def __create_write_items__(self, name: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.default_planner import create_default_local_save_plan

        (item,) = create_default_local_save_plan({name: Layout().record()}, False).items
        assert item.tensor_data is not None
        vars(item.tensor_data.chunk).update(_scales_of(self), layout=tuple(self.shape))
        return [item]

    def __get_tensor_shard__(self, _: object) -> Tensor:
        return self.plain()


class ExtraStateModule(torch.nn.Module):
    """Saves its layout, and loads a checkpoint unless that records another."""

    def get_extra_state(self) -> Tensor:
        return self._layout().record()

    def set_extra_state(self, state: object) -> None:
        """Keeps nothing: the layout was compared before the weights were loaded."""

    def _layout(self) -> Layout:
        return Layout()

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and _is_record(record := destination[prefix + KEY]):
            destination[prefix + KEY] = _Record.of(record, **_scales_of(record))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        stored = Layout.read(state_dict.setdefault(prefix + KEY, None))
        if conflict := self._layout().conflict(prefix + KEY, stored):
            *_, errors = args
            errors.append(conflict)
        else:
            super()._load_from_state_dict(state_dict, prefix, *args)
