"""A transformer block written from its formulas, one unpadded sequence at a time.

It shares no code with the package: it reads a state_dict and the constructor's arguments.
"""

import math
from types import SimpleNamespace

import torch

DEFAULTS = {
    "num_gqa_groups": None,
    "layernorm_epsilon": 1e-5,
    "self_attn_mask_type": "causal",
    "window_size": None,
    "enc_dec_attn_mask_type": "no_mask",
    "enc_dec_window_size": None,
    "bottom_right_diagonal": None,
    "enc_dec_bottom_right_diagonal": None,
    "apply_residual_connection_post_layernorm": False,
    "output_layernorm": False,
    "parallel_attention_mlp": False,
    "layer_type": "encoder",
    "fuse_qkv_params": False,
    "qkv_weight_interleaved": True,
    "rotary_pos_interleaved": False,
    "zero_centered_gamma": False,
    "activation": "gelu",
    "activation_params": {},
    "normalization": "LayerNorm",
    "qk_norm_type": None,
    "qk_norm_eps": 1e-6,
    "qk_norm_before_rope": False,
    "softmax_type": "vanilla",
    "softcap": 0.0,
}


def wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def norm(x, kind, eps, weight=None, bias=None, zero_centered=False):
    y = wide(x)
    if kind == "L2Normalization":
        return (y / ((y * y).sum(-1, keepdim=True) + eps).sqrt()).to(x.dtype)
    if kind == "LayerNorm":
        y = y - y.mean(-1, keepdim=True)
    y = y / ((y * y).mean(-1, keepdim=True) + eps).sqrt() * (wide(weight) + zero_centered)
    return (y + bias if kind == "LayerNorm" else y).to(x.dtype)


def activation(x, name, limit=7.0, alpha=1.702):
    if name == "gelu":
        return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    if name == "qgelu":
        return x * torch.sigmoid(1.702 * x)
    if name == "silu":
        return x * torch.sigmoid(x)
    if name in ("relu", "srelu"):
        return x.clamp(min=0) ** (2 if name == "srelu" else 1)
    a, b = x[..., : x.shape[-1] // 2], x[..., x.shape[-1] // 2 :]
    if name == "clamped_swiglu":
        a = a.clamp(max=limit)
        return a * torch.sigmoid(alpha * a) * (b.clamp(-limit, limit) + 1)
    return activation(a, "silu" if name == "swiglu" else name.replace("glu", "lu")) * b


def rotate(x, angles, interleaved):
    """x is [s, heads, d] and angles [at least s, 1, 1, r]."""
    r = angles.shape[-1]
    first = torch.arange(0, r, 2) if interleaved else torch.arange(r // 2)
    second = first + (1 if interleaved else r // 2)
    angle = angles[: len(x), 0][..., first].to(wide(x))
    out = wide(x).clone()
    out[..., first] = x[..., first] * angle.cos() - x[..., second] * angle.sin()
    out[..., second] = x[..., second] * angle.cos() + x[..., first] * angle.sin()
    return out.to(x.dtype)


class PlainLayer:
    def __init__(self, state, **arguments):
        self.state = state
        self.c = SimpleNamespace(**(DEFAULTS | arguments))
        self.heads = self.c.num_attention_heads
        self.groups = self.c.num_gqa_groups or self.heads

    def __call__(self, x, memory=None, **extras):
        """x is [s, hidden]. Extras: angles=(for Q, for K), bias [h, s, s], slopes [h]."""
        c = self.c
        post = c.apply_residual_connection_post_layernorm
        if c.output_layernorm:
            h = x + self.self_attention(x, "qkv", extras)
        else:
            normed = self.norm(x, "self_attention.layernorm_qkv.layer_norm_")
            h = (normed if post else x) + self.self_attention(normed, "layernorm_qkv", extras)
        if c.layer_type == "decoder":
            normed = self.norm(h, "inter_attention.layernorm_query.layer_norm_")
            h = (normed if post else h) + self.cross_attention(normed, memory, extras)
        normed = self.norm(x if c.parallel_attention_mlp else h, "layernorm_mlp.layer_norm_")
        inner = self.linear(normed, "layernorm_mlp.fc1_")
        inner = activation(inner, c.activation, **c.activation_params)
        h = (normed if post else h) + self.linear(inner, "layernorm_mlp.fc2_")
        return self.norm(h, "layernorm.") if c.output_layernorm else h

    def parameters(self, prefix):
        return self.state.get(prefix + "weight"), self.state.get(prefix + "bias")

    def linear(self, x, prefix):
        return torch.nn.functional.linear(x, *self.parameters(prefix))

    def norm(self, x, prefix):
        c, parameters = self.c, self.parameters(prefix)
        return norm(x, c.normalization, c.layernorm_epsilon, *parameters, c.zero_centered_gamma)

    def project(self, x, prefix, heads):
        """A tensor [s, heads[name], d] for each name."""
        if not self.c.fuse_qkv_params:
            return [
                self.linear(x, f"{prefix}{name}_").unflatten(-1, (count, -1))
                for name, count in heads.items()
            ]
        groups = self.groups if self.c.qkv_weight_interleaved else 1
        y = self.linear(x, prefix).unflatten(-1, (groups, sum(heads.values()) // groups, -1))
        return [part.flatten(1, 2) for part in y.split([n // groups for n in heads.values()], 2)]

    def self_attention(self, x, name, extras):
        heads = {"query": self.heads, "key": self.groups, "value": self.groups}
        q, k, v = self.project(x, f"self_attention.{name}.", heads)
        mask = self.c.self_attn_mask_type, self.c.window_size, self.c.bottom_right_diagonal
        return self.attend(q, k, v, "self_attention.", mask, **extras)

    def cross_attention(self, x, memory, extras):
        c, prefix = self.c, "inter_attention."
        (q,) = self.project(x, prefix + "layernorm_query.", {"query": self.heads})
        heads = {"key": self.groups, "value": self.groups}
        k, v = self.project(memory, prefix + "key_value.", heads)
        mask = c.enc_dec_attn_mask_type, c.enc_dec_window_size, c.enc_dec_bottom_right_diagonal
        return self.attend(q, k, v, prefix, mask, **extras)

    def attend(self, q, k, v, prefix, mask, angles=(None, None), bias=None, slopes=None):
        c = self.c
        q = self.position(q, prefix + "q_norm.", angles[0])
        k = self.position(k, prefix + "k_norm.", angles[1])
        k, v = (t.repeat_interleave(self.heads // self.groups, 1) for t in (k, v))
        scores = torch.einsum("ihd,jhd->hij", q, k) / math.sqrt(q.shape[-1])
        if c.softcap:
            scores = c.softcap * torch.tanh(scores / c.softcap)

        mask_type, window, bottom_right = mask
        left, right = window or (-1, 0 if "causal" in mask_type else -1)
        top_left = mask_type.endswith("causal") or bottom_right is False
        ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None]
        ahead = (ahead - (0 if top_left else len(k) - len(q))).to(q.device)
        if bias is not None:
            scores = scores + bias.to(scores)
        if slopes is not None:
            scores = scores - (slopes[:, None, None] * ahead.abs()).to(scores)
        hidden = ((left >= 0) & (ahead < -left)) | ((right >= 0) & (ahead > right))
        scores = scores.masked_fill(hidden, -math.inf)

        sink = scores.new_full((self.heads,), -math.inf if c.softmax_type == "vanilla" else 0.0)
        sink = self.state.get(prefix + "core_attention.softmax_offset", sink).to(scores)
        scores = torch.cat([scores, sink[:, None, None].expand(-1, len(q), 1)], -1)
        context = torch.einsum("hij,jhd->ihd", scores.softmax(-1)[..., :-1], v)
        return self.linear(context.flatten(1), prefix + "proj.")

    def position(self, x, norm_prefix, angles):
        c = self.c
        if angles is not None and not c.qk_norm_before_rope:
            x = rotate(x, angles, c.rotary_pos_interleaved)
        if c.qk_norm_type:
            x = norm(x, c.qk_norm_type, c.qk_norm_eps, *self.parameters(norm_prefix))
        if angles is not None and c.qk_norm_before_rope:
            x = rotate(x, angles, c.rotary_pos_interleaved)
        return x
