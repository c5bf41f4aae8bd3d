"""Which instances of Composable Kernel's attention get built."""

import itertools
from dataclasses import dataclass, replace

# dtype, head size, masked, bias, dropout
Kind = tuple[str, int, bool, str, bool]


@dataclass(frozen=True)
class Instance:
    architecture: str
    direction: str  # "fwd" or "bwd"
    dtype: str
    head_dim: int
    masked: bool = True  # A masked instance takes any window, and none.
    bias: str = "none"  # or "alibi", "bias", or "dbias" for a bias with its gradient
    dropout: bool = False

    @property
    def name(self) -> str:
        words = ["mask"] * self.masked + [self.bias] * (self.bias != "none")
        words += ["dropout"] * self.dropout
        return "_".join([f"ck_{self.direction}_hd{self.head_dim}_{self.dtype}", *words])

    @property
    def exact(self) -> bool:
        """Whether it takes only its own head size, and not the smaller multiples of 8.

        These run on the forward pipeline that loses its vector loads when it pads.
        """
        return self.head_dim == 256 or self.bias in ("bias", "dbias")

    @property
    def head_dim_v(self) -> int:
        return 128 if self.direction == "fwd" and self.head_dim in (96, 192) else self.head_dim

    @property
    def is_plain(self) -> bool:
        return self.bias == "none" and not self.dropout

    @property
    def has_transposing_loads(self) -> bool:
        """Whether Composable Kernel has a pipeline for it that is gfx950's alone."""
        has_features = self.is_plain or self.direction == "bwd"
        return self.architecture == "gfx950" and self.head_dim in (64, 128) and has_features

    @property
    def tile(self) -> tuple[int, int]:
        """The rows that a block owns, and how many of the other side it streams at a time.

        Composable Kernel's own choice, unless that spills registers in the loop.
        """
        if self.direction == "fwd":
            return 128, 128 if self.head_dim == 96 or (self.exact and self.head_dim > 64) else 64
        if self.head_dim == 128 and self.has_transposing_loads:
            return (192, 16) if self.is_plain else (128, 32)
        return 64 if self.head_dim == 256 else 128, 32 if self.head_dim <= 96 else 16

    @property
    def blocks_per_cu(self) -> int:
        """How many must fit, which bounds the registers of each."""
        if self.direction == "bwd" or (self.exact and self.head_dim > 64):
            return 1
        if self.bias == "alibi" and self.dropout:
            return 1
        return 3 if self.head_dim == 64 and not self.exact else 2


def _passes(
    architecture: str, dtype: str, head_dim: int, masked: bool, bias: str, dropout: bool
) -> list[Instance]:
    forward_bias = "bias" if bias == "dbias" else bias
    forward = Instance(architecture, "fwd", dtype, head_dim, masked, forward_bias, dropout)
    if head_dim == 192:  # It has no backward of that size, and AITER does.
        return [forward]
    return [forward, replace(forward, direction="bwd", bias=bias)]


def _every_kind() -> list[Kind]:
    return [
        (dtype, head_dim, masked, bias, dropout)
        for dtype, head_dim, masked, bias, dropout in itertools.product(
            ("bf16", "fp16"),
            (64, 128, 256),
            (False, True),
            ("none", "alibi", "bias", "dbias"),
            (False, True),
        )
        if (masked or (bias == "none" and not dropout))
        # In fp16 the dtype's minimum is too small to hide a key.
        and (dtype == "bf16" or bias in ("none", "alibi"))
    ]


_TEST: list[Kind] = [
    ("bf16", 128, True, "none", False),
    ("fp16", 64, False, "none", False),
    ("bf16", 128, True, "none", True),
    ("bf16", 64, True, "dbias", False),
    ("bf16", 64, True, "alibi", False),
    ("bf16", 64, True, "none", False),
    ("bf16", 64, True, "none", True),
    ("bf16", 96, True, "none", False),
    ("bf16", 192, True, "none", False),
    ("bf16", 256, True, "none", False),
]
_DEFAULT = [kind for kind in _every_kind() if kind[1] <= 128]
_DEFAULT += itertools.product(("bf16", "fp16"), (96, 192, 256), [True], ["none"], [False])
LISTS = {"none": [], "test": _TEST, "default": _DEFAULT, "wide": _DEFAULT + _every_kind()}


def instances(name: str, architecture: str) -> list[Instance]:
    """The list of that name, in the order in which the launcher should try them."""
    found = dict.fromkeys(each for kind in LISTS[name] for each in _passes(architecture, *kind))
    return sorted(found, key=lambda each: (each.head_dim, each.masked))
