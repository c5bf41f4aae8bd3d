"""Attention from its formula, one sequence at a time, on the tokens alone.

In float64 this is the truth. In the inputs' dtype it is plain PyTorch, whose error sets the bound.
"""

import math
from typing import NamedTuple

import torch


class Tokens(NamedTuple):
    """One side of one sequence."""

    entry: int  # On the batch axis; 0 if packed.
    rows: torch.Tensor  # In q, k or v
    pair_index: torch.Tensor  # In a bias or a mask
    positions: torch.Tensor  # From the first token, holes included
    length: int


class Sequence(NamedTuple):
    number: int
    queries: Tokens
    keys: Tokens


def as_bhsd(tensor, tensor_format):
    if tensor_format == "thd":
        return tensor.transpose(0, 1)[None]
    return tensor.permute([tensor_format.index(axis) for axis in "bhsd"])


def take_tokens(tensor, tensor_format, tokens):
    return as_bhsd(tensor, tensor_format)[tokens.entry].index_select(1, tokens.rows)


def take_pairs(tensor, sequence):
    """A sequence's [h or 1, queries, keys] part of a bias or a mask."""
    part = tensor[sequence.number if tensor.shape[0] > 1 else 0]
    for axis, tokens in ((1, sequence.queries), (2, sequence.keys)):
        if part.shape[axis] == 1:
            part = part.expand([len(tokens.rows) if n == axis else -1 for n in range(3)])
        else:
            part = part.index_select(axis, tokens.pair_index)
    return part


def default_slopes(heads):
    p = 2 ** math.floor(math.log2(heads))
    return [2 ** (-8 * (n + 1) / p if n < p else -4 * (2 * (n - p) + 1) / p) for n in range(heads)]


def dropout_rescale(dropout, draws=65536):
    """One over the share of the possible draws that are kept."""
    kept = draws - math.floor(float(torch.tensor(dropout, dtype=torch.float32)) * draws + 0.5)
    return draws / kept if kept else 0.0


def _offsets_from_diagonal(case, sequence):
    if "causal" in case.mask_type:
        bottom_right = case.mask_type.endswith("bottom_right")
    else:
        bottom_right = case.bottom_right_diagonal is not False
    shift = sequence.keys.length - sequence.queries.length if bottom_right else 0
    return sequence.keys.positions[None, :] - (sequence.queries.positions[:, None] + shift)


def visible_pairs(inputs, sequence):
    case = inputs.case
    offsets = _offsets_from_diagonal(case, sequence)
    left, right = case.window or ((-1, 0) if "causal" in case.mask_type else (-1, -1))
    visible = ((left == -1) | (offsets >= -left)) & ((right == -1) | (offsets <= right))
    if inputs.mask is not None:
        visible = visible & ~take_pairs(inputs.mask, sequence)
    if "bias" in inputs.tensors:
        bias = take_pairs(inputs.tensors["bias"].detach(), sequence)
        visible = visible & (bias != -math.inf) & (bias != torch.finfo(bias.dtype).min)
    return visible.expand(case.heads, *offsets.shape)


def _matmul(a, b):
    if a.is_cpu and a.element_size() == 2:
        # What a 16-bit product computes, without its slowness on most processors.
        return (a.float() @ b.float()).to(a.dtype)
    return a @ b


def _scores(inputs, tensors, sequence, visible):
    case = inputs.case
    q = take_tokens(tensors["q"], case.format, sequence.queries)
    k = take_tokens(tensors["k"], case.format, sequence.keys)
    scores = _matmul(q, k.repeat_interleave(len(q) // len(k), 0).mT)
    if "bias" in tensors:
        bias = torch.where(visible, take_pairs(tensors["bias"], sequence), 0)
    if case.bias_type == "pre_scale_bias":
        scores = scores + bias
    scores = scores * (1 / math.sqrt(q.shape[-1]) if case.scale is None else case.scale)
    if case.softcap:
        scores = case.softcap * torch.tanh(scores / case.softcap)
    if case.bias_type == "post_scale_bias":
        scores = scores + bias
    if case.bias_type == "alibi":
        if inputs.slopes is None:
            slopes = torch.tensor(default_slopes(case.heads), dtype=torch.float64, device=q.device)
        else:
            slopes = inputs.slopes.expand(case.batch, -1)[sequence.number].double()
        distances = _offsets_from_diagonal(case, sequence).abs()
        scores = scores - (slopes[:, None, None] * distances).to(q.dtype)
    return torch.where(visible, scores, -math.inf)


def evaluate(inputs, dtype, keep=None, rescale=1.0):
    """The results ("out", "lse", "max_logit", "probs") and the gradients ("dq", ...) in `dtype`."""
    case = inputs.case
    tensors = {name: t.detach().to(dtype).requires_grad_() for name, t in inputs.tensors.items()}
    q = tensors["q"]
    sink_logit = 0.0 if case.softmax_type == "off-by-one" else -math.inf
    sinks = tensors.get("sinks", q.new_full((case.heads,), sink_logit))

    out = q.new_zeros(inputs.d_out.shape)
    out_rows = as_bhsd(out, case.format)
    lse = sinks.detach()[None, :, None].expand(out_rows.shape[:3]).clone()
    max_logit = q.new_full((case.heads,), -math.inf)
    all_probs, differentiated, cotangents = [], [], []
    for sequence in inputs.sequences:
        queries = sequence.queries
        visible = visible_pairs(inputs, sequence)
        scores = _scores(inputs, tensors, sequence, visible)
        if scores.numel():
            max_logit = torch.maximum(max_logit, scores.detach().amax((1, 2)))

        # The sink is one more key. A row with neither gets a stand-in, which takes all the weight.
        is_empty = ~visible.any(2, keepdim=True) & (sinks[:, None, None] == -math.inf)
        logits = torch.cat([scores, torch.where(is_empty, 0, sinks[:, None, None])], 2)
        weights = logits.softmax(2)[..., :-1]
        row_lse = torch.where(is_empty[..., 0], -math.inf, logits.logsumexp(2))
        all_probs.append(weights.detach())
        if keep is not None:
            weights = weights * take_pairs(keep, sequence) * rescale
        v = take_tokens(tensors["v"], case.format, sequence.keys)
        rows = _matmul(weights, v.repeat_interleave(case.heads // len(v), 0))

        out_rows[queries.entry, :, queries.rows] = rows.detach()
        lse[queries.entry, :, queries.rows] = row_lse.detach()
        differentiated.append(rows)
        cotangents.append(take_tokens(inputs.d_out, case.format, queries).to(dtype))
        if inputs.d_lse is not None:
            d_lse = inputs.d_lse.T[None] if case.format == "thd" else inputs.d_lse
            differentiated.append(row_lse)
            cotangents.append(d_lse[queries.entry, :, queries.rows].to(dtype))

    lse = lse[0].T if case.format == "thd" else lse
    results = {"out": out, "lse": lse, "max_logit": max_logit, "probs": all_probs}
    if wanted := {f"d{name}": tensors[name] for name in inputs.leaves()}:
        gradients = torch.autograd.grad(differentiated, list(wanted.values()), cotangents)
        results.update(zip(wanted, gradients, strict=True))
    return results


def unreachable(inputs):
    """For the output and each gradient, the entries that no visible pair touches: exact zeros."""
    case = inputs.case
    probes = {
        name: torch.zeros_like(tensor, dtype=torch.float32, requires_grad=True)
        for name, tensor in inputs.tensors.items()
        if name in ("q", "k", "bias")
    }
    touches = 0
    for sequence in inputs.sequences:
        visible = visible_pairs(inputs, sequence)
        q = take_tokens(probes["q"], case.format, sequence.queries)[..., 0]
        k = take_tokens(probes["k"], case.format, sequence.keys)[..., 0]
        pairs = q[:, :, None] + k.repeat_interleave(len(q) // len(k), 0)[:, None, :]
        if "bias" in probes:
            pairs = pairs + take_pairs(probes["bias"], sequence)
        touches = touches + (pairs * visible).sum()
    counts = dict(zip(probes, torch.autograd.grad(touches, list(probes.values())), strict=True))
    q, k = counts["q"][..., :1] == 0, counts["k"][..., :1] == 0
    zeros = {"out": q, "dq": q, "dk": k, "dv": k}
    return zeros | ({"dbias": counts["bias"] == 0} if "bias" in counts else {})
