"""Has optimizers hand out their state for a split parameter as shares, as its module does.

Nothing leads from a parameter to its optimizer, so each one is met at its first step.
"""

import functools
import weakref
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from ..._base.stored_tensor import plain
from ._shares import placed

_split_modules: weakref.WeakSet[Any] = weakref.WeakSet()
_met: weakref.WeakSet[Optimizer] = weakref.WeakSet()


def place_optimizer_state_of(module: torch.nn.Module) -> None:
    _watch_steps()
    _split_modules.add(module)


@functools.cache
def _watch_steps() -> None:
    register_optimizer_step_pre_hook(_meet)


def _meet(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or optimizer in _met:
        return
    _met.add(optimizer)
    optimizer.register_state_dict_post_hook(_place_state)
    optimizer.register_load_state_dict_post_hook(_keep_plain_state)
    _keep_plain_state(optimizer)


def _place_state(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    places = {
        id(getattr(module, name)): module._place(name)
        for module in _split_modules
        for name in module._shardings
    }
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        for parameter, key in zip(group["params"], saved_group["params"], strict=False):
            if id(parameter) in places and key in saved["state"]:
                saved["state"][key] = {
                    name: placed(value, places[id(parameter)]) if _has_axes(value) else value
                    for name, value in saved["state"][key].items()
                }


def _has_axes(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0


def _keep_plain_state(optimizer: Optimizer) -> None:
    for state in optimizer.state.values():
        if isinstance(state, dict):
            state.update({name: plain(value) for name, value in state.items()})
