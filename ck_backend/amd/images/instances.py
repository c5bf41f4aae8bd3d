"""Which instances of Composable Kernel's attention get built."""

import itertools
from dataclasses import dataclass

# dtype, head size, masked, bias, dropout
Kind = tuple[str, int, bool, str, bool]


@dataclass(frozen=True)
class Instance:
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
    def own_rows(self) -> int:
        return 64 if self.direction == "bwd" and self.head_dim == 256 else 128

    @property
    def streamed_rows(self) -> int:
        """Composable Kernel's own choice, except at 192, where its 128 keys spill registers."""
        if self.direction == "bwd":
            return 32 if self.head_dim <= 96 else 16
        return 64 if self.head_dim in (64, 192) else 128

    def has_transposing_loads(self, architecture: str) -> bool:
        """Whether it gets one of the pipelines that Composable Kernel has for gfx950 alone."""
        is_plain = self.bias == "none" and not self.dropout
        return architecture == "gfx950" and self.head_dim == 64 and is_plain


def _passes(dtype: str, head_dim: int, masked: bool, bias: str, dropout: bool) -> list[Instance]:
    forward_bias = "bias" if bias == "dbias" else bias
    forward = Instance("fwd", dtype, head_dim, masked, forward_bias, dropout)
    if head_dim == 192:  # It has no backward of that size, and AITER does.
        return [forward]
    return [forward, Instance("bwd", dtype, head_dim, masked, bias, dropout)]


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
    ("bf16", 96, True, "none", False),
    ("bf16", 192, True, "none", False),
    ("bf16", 256, True, "none", False),
]
_DEFAULT = [kind for kind in _every_kind() if kind[1] <= 128]
_DEFAULT += itertools.product(("bf16", "fp16"), (96, 192, 256), [True], ["none"], [False])
LISTS = {"none": [], "test": _TEST, "default": _DEFAULT, "wide": _DEFAULT + _every_kind()}


def instances(name: str) -> list[Instance]:
    """The list of that name, in the order in which the launcher should try them."""
    found = dict.fromkeys(each for kind in LISTS[name] for each in _passes(*kind))
    return sorted(found, key=lambda each: (each.head_dim, each.masked))
