"""What the tests of `BlockMask` share."""

import torch
from torch.nn.attention.flex_attention import (
    create_block_mask,
)

import transformer_engine_rocm.pytorch as te

LENGTH = 300
OPTIONS = {"qkv_format": "bhsd", "attn_mask_type": "arbitrary"}


def qkv(device, length=LENGTH, batch=2, heads=2):
    shape = (3, batch, heads, length, 64)
    return torch.randn(shape, device=device, dtype=torch.bfloat16, requires_grad=True).unbind()


def documents(ends, device):
    document = torch.bucketize(torch.arange(ends[-1]), torch.tensor(ends), right=True).to(device)
    return document, lambda b, h, i, j: (j <= i) & (document[i] == document[j])


def block_mask(rule, device, length=LENGTH, **options):
    return create_block_mask(rule, None, None, length, length, device, **options)


def dense(rule, device, length=LENGTH):
    at = torch.arange(length, device=device)
    return ~rule(0, 0, at[:, None], at)


def assert_same(tensors, mask, hidden, attend=te.attention):
    out, expected = attend(*tensors, mask, **OPTIONS), te.attention(*tensors, hidden, **OPTIONS)
    torch.testing.assert_close(out, expected)
    gradients = (torch.autograd.grad(each, tensors, expected) for each in (out, expected))
    torch.testing.assert_close(*gradients, atol=0.05, rtol=0.02)


def counted(rule):
    calls = []
    return calls, lambda b, h, i, j: calls.append(0) or rule(b, h, i, j)


def two_layers(q, mask):
    for _ in range(2):
        q = te.attention(q, q, q, mask, **OPTIONS)
    return q.float().square().sum()


def gradient(q, mask, function=two_layers):
    return torch.autograd.grad(function(q, mask), q)[0]
