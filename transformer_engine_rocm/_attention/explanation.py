"""Why a call goes where it goes."""

import dataclasses
from typing import NamedTuple

from .problem import Problem


class Verdict(NamedTuple):
    """One backend's answer for one pass. It can run the pass if it gives no reasons."""

    direction: str
    backend: str
    chosen: bool
    kernel: str
    reasons: tuple[str, ...]


class Order(NamedTuple):
    """Where one pass's order of the fused backends comes from."""

    direction: str
    kind: str
    table: str | None  # The path of the table that changed the order, if one did.
    times: str


def list_refusals(verdicts: list[Verdict]) -> str:
    """A line for each backend that refuses the forward; empty if one of them runs it."""
    forward = [verdict for verdict in verdicts if verdict.direction == "forward"]
    if any(verdict.chosen for verdict in forward):
        return ""
    return "".join(f"\n  {each.backend}: {'; '.join(each.reasons)}" for each in forward)


def describe_mask(problem: Problem) -> str:
    kinds = []
    if problem.mask is not None:
        kinds.append(f"a dense tensor {list(problem.mask.shape)}, read into tiles in each pass")
    if problem.mask_tiles is not None:
        kinds.append(f"a BlockMask, in {list(problem.mask_tiles.shape)} tiles")
    if problem.window_left >= 0:
        kinds.append(f"a window of ({problem.window_left}, {problem.window_right})")
    elif problem.window_right >= 0:
        kinds.append(f"causal from the {'bottom right' if problem.bottom_right else 'top left'}")
    if problem.padding_q is not None or problem.padding_kv is not None:
        kinds.append("a padding mask")
    if problem.cu_seqlens_q is not None or problem.cu_seqlens_kv is not None:
        kinds.append("lengths")
    return "; ".join(kinds) or "none"


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Every backend's verdict on a call, in order of preference. It prints as a table."""

    verdicts: tuple[Verdict, ...]
    orders: tuple[Order, ...] = ()
    mask: str = "none"  # What hides pairs, in words

    @property
    def forward(self) -> str | None:
        """The backend that would run the forward, if any."""
        return self._chosen("forward")

    @property
    def backward(self) -> str | None:
        """The backend that would run the backward; None if no input needs a gradient."""
        return self._chosen("backward")

    def _chosen(self, direction: str) -> str | None:
        chosen = (each for each in self.verdicts if each.chosen and each.direction == direction)
        return next((verdict.backend for verdict in chosen), None)

    def __repr__(self) -> str:
        rows = [("pass", "backend", "verdict", "kernel or reason")]
        for each in self.verdicts:
            status = "chosen" if each.chosen else "refused" if each.reasons else "able"
            first, *others = each.reasons or (each.kernel,)
            rows.append((each.direction, each.backend, status, first))
            rows.extend(("", "", "", reason) for reason in others)
        lines = ["{:<10}{:<10}{:<9}{}".format(*row) for row in rows]
        lines += [f"Mask: {self.mask}"] * (self.mask != "none")
        for direction, kind, table, times in self.orders:
            if table is not None:
                lines += [f"The {direction}'s order is from {table}:", f"  {kind} -> {times}"]
        return "\n".join(lines)
