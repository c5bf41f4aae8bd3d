"""An attention call as `explain`, `bench` and `tune` describe it, and its tensors."""

import argparse
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import pytorch as te
from .._attention import Explanation
from .._base.internals import zeros_without_memory
from .options import determinism, number_up_to, whole_number

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


@dataclasses.dataclass(frozen=True)
class Workload:
    """Each field is the option of that name."""

    batch: int = 2
    seq_len: int = 2048
    kv_len: int | None = None
    packed: tuple[int, ...] | None = None
    heads: int = 16
    kv_heads: int | None = None
    head_dim: int = 128
    v_head_dim: int | None = None
    dtype: str = "bf16"
    layout: str = "bshd"
    non_causal: bool = False
    window: int | None = None
    padding_mask: bool = False
    arbitrary_mask: bool = False
    bias: str | None = None
    softcap: float = 0.0
    sinks: bool = False
    dropout: float = 0.0
    deterministic: bool = False
    forward_only: bool = False

    def __str__(self) -> str:
        """As options. The sizes are always there, and the rest where it is not the default."""
        sizes = {"heads", "head_dim", "dtype", *(() if self.packed else ("batch", "seq_len"))}
        words = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value != field.default or field.name in sizes:
                words.append(_option(field.name))
                if value is not True:
                    words.append(",".join(map(str, value)) if type(value) is tuple else str(value))
        return " ".join(words)

    @property
    def directions(self) -> tuple[str, ...]:
        return ("forward",) if self.forward_only else ("forward", "backward")

    @property
    def extents(self) -> tuple[int, int]:
        """The longest sequence's queries and keys."""
        if self.packed:
            return max(self.packed), max(self.packed)
        return self.seq_len, self.kv_len or self.seq_len

    @property
    def window_size(self) -> tuple[int, int] | None:
        return None if self.window is None else (self.window, self.window * self.non_causal)

    def flops(self, direction: str) -> int:
        """Of the matrix products, over the pairs that the diagonal and the window leave."""
        if self.packed:
            pairs = sum(self._visible_pairs(length, length) for length in self.packed)
        else:
            pairs = self.batch * self._visible_pairs(*self.extents)
        qk, v = self.head_dim, self.v_head_dim or self.head_dim
        return 2 * pairs * self.heads * (qk + v if direction == "forward" else 3 * qk + 2 * v)

    def _visible_pairs(self, queries: int, keys: int) -> int:
        unbounded = queries + keys
        left, right = self.window_size or (unbounded, unbounded * self.non_causal)
        diagonal = torch.arange(keys - queries, keys)
        first, end = (diagonal - left).clamp(min=0), (diagonal + right + 1).clamp(max=keys)
        return int((end - first).clamp(min=0).sum())


def _option(field: str) -> str:
    return "--" + field.replace("_", "-")


def _lengths(text: str) -> tuple[int, ...]:
    return tuple(map(whole_number(1), text.split(",")))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("the call", argument_default=argparse.SUPPRESS)

    def add(field: str, help_text: str, **settings: Any) -> None:
        if default := getattr(Workload, field):
            help_text += f" (default: {default})"
        group.add_argument(_option(field), help=help_text, **(settings or {"action": "store_true"}))

    size: dict[str, Any] = {"type": whole_number(1), "metavar": "N"}
    add("batch", "sequences", **size)
    add("seq_len", "queries in each sequence", **size)
    add("kv_len", "keys in each sequence (default: as many as queries)", **size)
    add("packed", "lengths of a thd batch, instead of those three", type=_lengths, metavar="N,N")
    add("heads", "query heads", **size)
    add("kv_heads", "key and value heads (default: as many as query heads)", **size)
    add("head_dim", "head size", **size)
    add("v_head_dim", "V's head size, if it differs", **size)
    add("dtype", "of Q, K and V", choices=_DTYPES)
    add("layout", "order of the axes", choices=("bshd", "sbhd"))
    add("non_causal", "let queries see later keys; otherwise causal from the bottom right")
    add("window", "how far from the diagonal a query sees", type=whole_number(0), metavar="N")
    add("padding_mask", "hide up to half of each sequence, at its end")
    add("arbitrary_mask", "add a boolean mask of query-key pairs")
    add(
        "bias",
        "a [1, heads, queries, keys] tensor without or with a gradient, or ALiBi",
        choices=("fixed", "learnable", "alibi"),
    )
    add("softcap", "cap the scores at this", type=number_up_to(1e30), metavar="CAP")
    add("sinks", "add a learnable sink to each head")
    add("dropout", "drop this share of the probabilities", type=number_up_to(1), metavar="P")
    add("deterministic", "allow only kernels whose results repeat")
    add("forward_only", "no backward follows, as in inference")


def described_in(arguments: argparse.Namespace) -> Workload | None:
    """None if no option describes a call."""
    names = [field.name for field in dataclasses.fields(Workload)]
    given = {name: getattr(arguments, name) for name in names if name in arguments}
    for name in ("batch", "seq_len", "kv_len", "layout"):
        if "packed" in given and name in given:
            raise ValueError(f"--packed cannot go with {_option(name)}")
    for name in ("packed", "kv_len", "arbitrary_mask"):
        if "padding_mask" in given and name in given:
            raise ValueError(f"--padding-mask cannot go with {_option(name)}")
    workload = Workload(**given)
    if sum(workload.packed or ()) >= 2**31:
        raise ValueError(f"--packed has {sum(given['packed'])} tokens; expected fewer than 2^31")
    if workload.heads % (workload.kv_heads or 1):
        raise ValueError(
            f"--kv-heads is {workload.kv_heads}; expected a divisor of --heads {workload.heads}"
        )
    return workload if given else None


class _AlignedAddresses(TorchFunctionMode):
    """The selector looks at where a tensor starts, and one without memory starts nowhere."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        return 1 << 12 if func is Tensor.data_ptr and not result else result


class Inputs:
    """A workload's tensors on a device. Unless `filled`, they have no memory, for `explain`."""

    def __init__(self, workload: Workload, device: torch.device, *, filled: bool) -> None:
        self.workload, self.device, self._filled = workload, device, filled
        w = workload
        kv_heads, v_head_dim = w.kv_heads or w.heads, w.v_head_dim or w.head_dim
        queries, keys = w.extents
        self.qkv = [
            self._tensor(*self._token_axes(queries), w.heads, w.head_dim),
            self._tensor(*self._token_axes(keys), kv_heads, w.head_dim),
            self._tensor(*self._token_axes(keys), kv_heads, v_head_dim),
        ]
        self.leaves = list(self.qkv)
        self.options: dict[str, Any] = {}
        if w.packed:
            ends = list(itertools.accumulate(w.packed, initial=0))
            cu_seqlens = torch.tensor(ends, dtype=torch.int32, device=device)
            self.options |= {"cu_seqlens_q": cu_seqlens, "cu_seqlens_kv": cu_seqlens}
            self.options |= {"max_seqlen_q": queries, "max_seqlen_kv": keys}
        if w.padding_mask:
            self.options["attention_mask"] = self._padding_mask()
        if w.arbitrary_mask:
            make = torch.empty if filled else zeros_without_memory
            mask = make((1, 1, queries, keys), dtype=torch.bool, device=device)
            self.options["attention_mask"] = mask.bernoulli_(0.25) if filled else mask
        if w.bias == "alibi":
            self.options["core_attention_bias_type"] = "alibi"
        elif w.bias:
            bias = self._tensor(1, w.heads, queries, keys)
            self.options["core_attention_bias_type"] = "post_scale_bias"
            self.options["core_attention_bias"] = bias
            self.leaves += [bias] * (w.bias == "learnable")
        for leaf in self.leaves:
            leaf.requires_grad_()

    def _padding_mask(self) -> Tensor:
        batch, rows = self.workload.batch, self.workload.seq_len
        if not self._filled:
            return zeros_without_memory((batch, 1, 1, rows), dtype=torch.bool, device=self.device)
        lengths = torch.linspace(rows, rows / 2, batch, device=self.device)
        return torch.arange(rows, device=self.device) >= lengths.view(-1, 1, 1, 1)

    def _token_axes(self, length: int) -> tuple[int, ...]:
        w = self.workload
        if w.packed:
            return (sum(w.packed),)
        return (w.batch, length) if w.layout == "bshd" else (length, w.batch)

    def _tensor(self, *shape: int) -> Tensor:
        make = torch.randn if self._filled else zeros_without_memory
        return make(shape, dtype=_DTYPES[self.workload.dtype], device=self.device)

    def module(self, backend: str | None) -> te.DotProductAttention:
        w = self.workload
        queries, keys = w.extents
        causal = "causal" if queries == keys else "causal_bottom_right"
        mask_type = [
            *["padding"] * bool(w.packed or w.padding_mask),
            *[causal] * (not w.non_causal),
        ]
        return te.DotProductAttention(
            w.heads,
            (w.head_dim, w.v_head_dim or w.head_dim),
            num_gqa_groups=w.kv_heads,
            attention_dropout=w.dropout,
            qkv_format="thd" if w.packed else w.layout,
            attn_mask_type="_".join(mask_type) or "no_mask",
            window_size=w.window_size,
            softmax_type="learnable" if w.sinks else "vanilla",
            softcap=w.softcap,
            backend=backend,
            device=self.device,
        )

    def explain(self, backend: str | None = None, *, forward_only: bool = False) -> Explanation:
        wants_backward = not (forward_only or self.workload.forward_only)
        with (
            determinism(self.workload.deterministic),
            torch.set_grad_enabled(wants_backward),
            _AlignedAddresses(),
        ):
            return self.module(backend).explain(*self.qkv, **self.options)
