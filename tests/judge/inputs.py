"""Makes a case's tensors, with NaN wherever there is no token."""

import dataclasses
import itertools
import random

import torch

from .blocks import draw_blocks
from .case import Case
from .formula import Sequence, Tokens, as_bhsd, take_pairs
from .layouts import LAYOUTS, stored_transposed


@dataclasses.dataclass
class Inputs:
    case: Case
    sequences: list[Sequence]
    pairs_shape: tuple[int, int, int, int]
    tensors: dict  # q, k, v, and bias and sinks if the case has them
    d_out: torch.Tensor
    d_lse: torch.Tensor | None
    mask: torch.Tensor | None
    slopes: torch.Tensor | None
    rng_state: torch.Tensor | None
    length_arguments: dict
    block_mask: object = None  # What is passed in place of `mask`

    def arguments(self):
        """The keyword arguments of `te.attention`."""
        case = self.case
        mask = self.mask if self.block_mask is None else self.block_mask
        return {
            **self.length_arguments,
            **({} if mask is None else {"attention_mask": mask}),
            "q": self.tensors["q"],
            "k": self.tensors["k"],
            "v": self.tensors["v"],
            "qkv_format": case.format,
            "attn_mask_type": case.mask_type,
            "window_size": case.window,
            "bottom_right_diagonal": case.bottom_right_diagonal,
            "core_attention_bias_type": case.bias_type,
            "core_attention_bias": self.tensors.get("bias"),
            "alibi_slopes": self.slopes,
            "softmax_scale": case.scale,
            "softcap": case.softcap,
            "softmax_type": case.softmax_type,
            "softmax_offset": self.tensors.get("sinks"),
            "attention_dropout": case.dropout,
            "rng_state": self.rng_state,
            "return_lse": case.lse,
            "return_max_logit": case.max_logit,
        }

    def leaves(self):
        return {name: tensor for name, tensor in self.tensors.items() if tensor.requires_grad}


@dataclasses.dataclass
class _Side:
    rows: int
    extent: int
    token_rows: list[list[int]]
    starts: list[int] | None = None  # Packed only; the last is the end of the last slot.

    def tokens(self, n, device):
        rows = self.token_rows[n]
        first = rows[0] if rows else 0
        index = torch.tensor(rows, dtype=torch.int64).to(device, non_blocking=True)
        length = rows[-1] - first + 1 if rows else 0
        if self.starts is None:
            return Tokens(n, index, index, index - first, length)
        return Tokens(0, index, index - first, index - first, length)

    def cu_seqlens(self, device):
        ends = itertools.accumulate(map(len, self.token_rows), initial=0)
        return torch.tensor(list(ends), dtype=torch.int32, device=device)

    def padding_mask(self, device):
        mask = torch.ones(len(self.token_rows), 1, 1, self.rows, dtype=torch.bool)
        for n, rows in enumerate(self.token_rows):
            mask[n, 0, 0, rows] = False
        return mask.to(device)


def _draw_side(case, padding, rows, lengths, rng):
    if padding is None:
        return _Side(rows, rows, [list(range(rows))] * case.batch)
    if lengths is None:
        choices = [0, rows, *(rng.randint(0, rows) for _ in range(6))]
        lengths = [rng.choice(choices) for _ in range(case.batch)]
        lengths[rng.randrange(case.batch)] = rows - rng.randint(0, rows // 4)
    if case.format == "thd":
        slots = (length + case.gaps * rng.choice([0, 1, 5, 40]) for length in lengths)
        slots = (rows + -rows % case.slot_multiple for rows in slots)
        starts = list(itertools.accumulate(slots, initial=0))
        tokens = [list(range(s, s + length)) for s, length in zip(starts, lengths, strict=False)]
        return _Side(starts[-1] + case.spare_rows, max(lengths), tokens, starts)
    if padding == "holes":
        return _Side(rows, rows, [sorted(rng.sample(range(rows), length)) for length in lengths])
    firsts = [rows - length if padding == "left" else 0 for length in lengths]
    return _Side(rows, rows, [list(range(s, s + n)) for s, n in zip(firsts, lengths, strict=True)])


def _length_arguments(case, padding, queries, keys, device):
    if padding is None:
        return {}
    if padding != "cu_seqlens":
        if keys is queries:
            return {"attention_mask": queries.padding_mask(device)}
        return {"attention_mask": (queries.padding_mask(device), keys.padding_mask(device))}
    arguments = {}
    for name, side in (("q", queries), ("kv", keys)):
        is_shared = name == "kv" and keys is queries
        cu_seqlens = arguments["cu_seqlens_q"] if is_shared else side.cu_seqlens(device)
        arguments[f"cu_seqlens_{name}"] = cu_seqlens
        if (case.gaps or case.slot_multiple > 1) and case.format == "thd":
            starts = torch.tensor(side.starts, dtype=torch.int32, device=device)
            arguments[f"cu_seqlens_{name}_padded"] = starts
        if case.gives_max_seqlen:
            arguments[f"max_seqlen_{name}"] = side.extent
    return arguments


class _Maker:
    def __init__(self, case, device):
        self.case, self.device = case, device
        self.generator = torch.Generator(device).manual_seed(case.seed)

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator, device=self.device)

    def uniform(self, *shape):
        return torch.rand(shape, generator=self.generator, device=self.device)

    def rows(self, side, all_tokens, heads, channels, deviation=1.0, dtype=None):
        sizes = {"b": self.case.batch, "h": heads, "s": side.rows, "t": side.rows, "d": channels}
        values = self.normal(*(sizes[axis] for axis in self.case.format)) * deviation
        result = torch.full_like(values, torch.nan)
        source, target = as_bhsd(values, self.case.format), as_bhsd(result, self.case.format)
        for tokens in all_tokens:
            target[tokens.entry, :, tokens.rows] = source[tokens.entry, :, tokens.rows]
        return result.to(dtype or self.case.dtype)

    def pairs(self, values):
        return stored_transposed(values, 2, 3) if self.case.transposed_pairs else values

    def bias(self, shape, sequences):
        values = self.normal(*shape).to(self.case.dtype)
        if self.case.bias_hides:
            draws = self.uniform(*shape) * self.uniform(*shape[:3], 1).ge(0.1)
            values = values.masked_fill(draws < 0.3, torch.finfo(self.case.dtype).min)
            values = values.masked_fill(draws * self.uniform(*shape) > 0.6, -torch.inf)
        probe = torch.zeros(shape, device=self.device, requires_grad=True)
        with torch.enable_grad():
            reads = sum(take_pairs(probe, sequence).sum() for sequence in sequences)
        (read_count,) = torch.autograd.grad(reads, probe)
        return self.pairs(values.masked_fill(read_count == 0, torch.nan))


def _spelt(shape, spelling):
    return [1 if letter == "1" else size for letter, size in zip(spelling, shape, strict=True)]


def _lead_with_first_keys(case, q, k, key_tokens):
    q[..., 0].mul_(0).add_(4)
    k[..., 0].mul_(0)
    for tokens in key_tokens:
        lead = case.first_key_lead * case.head_dim**0.5 / 4
        as_bhsd(k, case.format)[tokens.entry, :, tokens.rows[:1], 0] = lead


def make_inputs(case, device):
    rng = random.Random(case.seed)
    padding = case.padding
    if case.format == "thd" or (padding is None and "padding" in case.mask_type):
        padding = "cu_seqlens"
    queries = keys = _draw_side(case, padding, case.queries, case.lengths_q, rng)
    if case.keys is not None or case.lengths_kv is not None:
        rows = case.queries if case.keys is None else case.keys
        keys = _draw_side(case, padding, rows, case.lengths_kv, rng)
    query_tokens = [queries.tokens(n, device) for n in range(case.batch)]
    key_tokens = [keys.tokens(n, device) for n in range(case.batch)]
    sequences = list(map(Sequence, range(case.batch), query_tokens, key_tokens))
    pairs_shape = (case.batch, case.heads, queries.extent, keys.extent)

    make = _Maker(case, device)
    kv_heads, head_dim_v = case.kv_heads or case.heads, case.head_dim_v or case.head_dim
    q = make.rows(queries, query_tokens, case.heads, case.head_dim, case.sharpness)
    k = make.rows(keys, key_tokens, kv_heads, case.head_dim)
    v = make.rows(keys, key_tokens, kv_heads, head_dim_v)
    for tensor in (as_bhsd(each, case.format) for each in (k, v) if case.shared_part):
        tensor += case.shared_part * make.normal(kv_heads, 1, tensor.shape[3])
    if case.first_key_lead:
        _lead_with_first_keys(case, q, k, key_tokens)
    q, k, v = LAYOUTS[case.layout](q, k, v)
    tensors = {"q": q, "k": k, "v": v}
    if case.bias_type in ("pre_scale_bias", "post_scale_bias"):
        tensors["bias"] = make.bias(_spelt(pairs_shape, case.bias_shape), sequences)
    if case.softmax_type == "learnable":
        tensors["sinks"] = (2 * make.normal(case.heads)).to(case.dtype).float()
    tensors = {
        name: tensor.detach().requires_grad_(name in case.gradients)
        for name, tensor in tensors.items()
    }
    (d_out,) = LAYOUTS[case.d_out_layout](make.rows(queries, query_tokens, case.heads, head_dim_v))

    d_lse = mask = block_mask = slopes = rng_state = None
    if case.lse:
        d_lse = make.rows(queries, query_tokens, case.heads, 1, dtype=torch.float32)
        d_lse = (d_lse if case.format == "thd" else as_bhsd(d_lse, case.format))[..., 0]
    if case.mask_shape or case.mask_type == "arbitrary":
        shape = _spelt(pairs_shape, case.mask_shape or "b1qk")
        mask = make.pairs((make.uniform(*shape) < 0.3) | (make.uniform(*shape[:3], 1) < 0.1))
        if case.mask_blocks and 0 not in pairs_shape:
            mask, block_mask = draw_blocks(mask, case, pairs_shape, make.uniform)
            mask = make.pairs(mask)
    if case.slopes:
        slopes = 0.5 * make.uniform(*(case.batch, case.heads)[-len(case.slopes) :])
    if case.dropout:
        rng_state = torch.tensor([rng.getrandbits(62), rng.getrandbits(62)], device=device)
    lengths = _length_arguments(case, padding, queries, keys, device)
    return Inputs(
        case,
        sequences,
        pairs_shape,
        tensors,
        d_out,
        d_lse,
        mask,
        slopes,
        rng_state,
        lengths,
        block_mask,
    )
