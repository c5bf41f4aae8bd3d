"""Weight initialisers. They are partials, not closures, so that modules can be pickled."""

import functools
import math
from collections.abc import Callable

import torch

InitMethod = Callable[[torch.Tensor], object]
"""Fills a parameter in place."""


def init_method_constant(val: float) -> InitMethod:
    """Sets every entry to `val`."""
    return functools.partial(torch.nn.init.constant_, val=val)


def init_method_normal(sigma: float) -> InitMethod:
    """Draws from N(0, sigma^2)."""
    return functools.partial(torch.nn.init.normal_, mean=0.0, std=sigma)


def scaled_init_method_normal(sigma: float, num_layers: int) -> InitMethod:
    """Draws from N(0, sigma^2 / (2 num_layers)), for weights that write to the residual stream."""
    return init_method_normal(sigma / math.sqrt(2.0 * num_layers))


def get_default_init_method() -> InitMethod:
    """What a module uses for its weights when given no `init_method`."""
    return init_method_normal(0.023)
