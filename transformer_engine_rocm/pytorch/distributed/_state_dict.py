"""State dicts of tensor-parallel modules, in the layout of the same model on one device."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._base.extra_state import KEY, with_share
from ..._base.stored_tensor import plain
from ._shares import placed
from ._tensor_parallel import TensorParallelModule

_Conversion = Callable[[str, Any, TensorParallelModule, str], Any]


def _split_entries(model: torch.nn.Module) -> Iterator[tuple[str, TensorParallelModule, str]]:
    """Each split parameter, and the record beside it: its path, its module and its name there."""
    for prefix, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, TensorParallelModule) and module._shardings:
            for name in (*module._shardings, KEY):
                yield f"{prefix}.{name}" if prefix else name, module, name


def _unwrapped(name: str) -> str:
    """Without the parts that PyTorch's wrappers add to a name, and some state dicts leave out."""
    wrappers = ("module", "_orig_mod", "_checkpoint_wrapped_module")
    return ".".join(part for part in name.split(".") if part not in wrappers)


def _convert(
    model: torch.nn.Module, state: Mapping[Any, Any], convert: _Conversion
) -> dict[Any, Any]:
    """Converts each tensor that is under a split parameter's name, at any depth, except scalars."""
    split = {_unwrapped(path): (module, name) for path, module, name in _split_entries(model)}
    unseen = set(split)

    def parameter_named(key: object) -> str | None:
        if split and not isinstance(key, str):
            raise ValueError(
                f"state has the key {key!r}; expected parameters' names, as get_state_dict() gives"
            )
        name = _unwrapped(str(key))
        # A flattened optimizer state has keys like "state.<name>.exp_avg".
        if name not in split and name.startswith("state."):
            name = name.removeprefix("state.").rpartition(".")[0]
        return name if name in split else None

    def visit(value: Any, name: str | None) -> Any:
        if isinstance(value, Mapping):
            return {key: visit(child, parameter_named(key) or name) for key, child in value.items()}
        if name is None or not isinstance(value, Tensor) or value.ndim == 0:
            return value
        unseen.discard(name)
        return convert(name, plain(value), *split[name])

    converted: dict[Any, Any] = visit(state, None)
    if split and len(unseen) == len(split):
        example = next(iter(split))
        raise ValueError(f"state has none of the model's split parameters, such as {example!r}")
    return converted


def _check_shape(name: str, tensor: Tensor, shape: tuple[int, ...], meaning: str) -> None:
    if tensor.shape != shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; expected {list(shape)}, {meaning}"
        )


def shard_state_dict(model: torch.nn.Module, state: Mapping[Any, Any]) -> dict[Any, Any]:
    """This rank's part of a one-device state dict, for `model.load_state_dict`."""

    def shard(path: str, whole: Tensor, module: TensorParallelModule, name: str) -> Any:
        ranks, rank = module.tp_size, module._group().rank()
        if name == KEY:
            return with_share(whole, ranks, rank)
        place = module._place(name)
        _check_shape(path, whole, place.whole_shape, "as on one device")
        return placed(module._shardings[name].share(whole, ranks, rank), place)

    return _convert(model, state, shard)


def gather_state_dict(model: torch.nn.Module, state: Mapping[Any, Any]) -> dict[Any, Any]:
    """The one-device form, on every rank, of `model.state_dict()` or of tensors named like it."""

    def gather(path: str, share: Tensor, module: TensorParallelModule, name: str) -> Any:
        if name == KEY:
            return with_share(share, None, None)
        _check_shape(path, share, module._place(name).shape, "this rank's share")
        if hasattr(share, "full_tensor"):  # FSDP2 has split it again.
            share = share.full_tensor()
        return module._shardings[name].gather(share.detach(), module._group())

    return _convert(model, state, gather)


def checkpoint_views(model: torch.nn.Module, state: Mapping[Any, Any]) -> dict[Any, Any]:
    """`state` as `torch.distributed.checkpoint` must see it, to save it or to load it in place.

    The state dicts of a model and of its optimizer are so already. This is for other tensors that
    are split like the parameters and keyed by their names, at any depth, such as their averages.
    """

    def place(path: str, share: Tensor, module: TensorParallelModule, name: str) -> Any:
        if name == KEY:
            return with_share(share, module.tp_size, module._rank())
        _check_shape(path, share, module._place(name).shape, "this rank's share")
        return placed(share, module._place(name))

    return _convert(model, state, place)
