"""Runs judged cases on an emulated GPU, and tells which kernels served or refused them."""

import os
from pathlib import Path
from unittest import mock

import torch
from judge import Case, Target, assert_served_result, formula, make_inputs, run

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm import _native
from transformer_engine_rocm._attention import route

LIBRARY = Path(_native.__file__).with_name("lib")
IMAGES = Path(os.environ.get("NVTE_CK_IMAGE_DIR") or LIBRARY / "ck.images")
PLAIN = Case(head_dim=128, heads=2, queries=150)
CAUSAL = PLAIN.but(mask_type="causal")
BOTTOM_RIGHT = PLAIN.but(mask_type="causal_bottom_right")
PADDED = PLAIN.but(mask_type="padding_causal", batch=3, lengths_q=(150, 0, 37))
PACKED = PLAIN.but(format="thd", mask_type="padding_causal", batch=4, lengths_q=(70, 0, 251, 1))
CROSS_PACKED = PACKED.but(mask_type="padding", lengths_kv=(200, 33, 0, 65))

# What both backends take in both passes.
SHARED_CASES = [
    PLAIN,
    CAUSAL,
    CAUSAL.but(queries=600, batch=1, heads=8, kv_heads=2),
    CAUSAL.but(sharpness=4.0, scale=0.2),
    CAUSAL.but(heads=6, kv_heads=2),
    CAUSAL.but(heads=3, kv_heads=1, batch=1, queries=17),
    CAUSAL.but(lse=True),
    *(CAUSAL.but(format=each) for each in ("sbhd", "bhsd")),
    *(CAUSAL.but(layout=each) for each in ("3hd", "h3d", "2hd", "h2d", "sliced", "mixed")),
    *(CAUSAL.but(d_out_layout=each) for each in ("transposed", "sliced", "unaligned")),
    *(CAUSAL.but(gradients=each) for each in (("q",), ("k",), ("v",))),
    PLAIN.but(keys=1),
    PLAIN.but(keys=333),
    BOTTOM_RIGHT.but(keys=290),
    BOTTOM_RIGHT.but(keys=41),
    BOTTOM_RIGHT.but(queries=600, keys=41, lse=True),
    PADDED,
    PADDED.but(d_out_layout="transposed", heads=4, kv_heads=2),
    PADDED.but(mask_type="padding", keys=90, lengths_kv=(3, 90, 0)),
    PACKED,
    PACKED.but(gaps=True, spare_rows=9, heads=4, kv_heads=1, lse=True),
    PACKED.but(layout="3hd", gives_max_seqlen=False),
    PACKED.but(batch=70, lengths_q=None, queries=20, heads=1, gaps=True),
    CROSS_PACKED.but(gaps=True, spare_rows=2),
    CROSS_PACKED.but(mask_type="padding_causal_bottom_right", gaps=True),
    CROSS_PACKED.but(mask_type="padding_causal_bottom_right", lengths_kv=(1, 1, 1, 1)),
]


def served(case, backend=None, inputs=None, attention=te.attention):
    """Judges a case, and returns the kernel of each pass."""
    inputs = inputs or make_inputs(case, "cpu")
    with te.record_attention() as calls:
        results = run(inputs, backend, attention)
    assert_served_result(inputs, results, calls)
    return [call.kernel for call in calls]


def served_by_pair(inputs, first, second):
    """Judges one backend's forward with another's backward, and returns the results."""

    def forward(**arguments):
        with Target(first, "cpu").chosen_by_flags():
            return te.attention(**arguments)

    with te.record_attention() as calls, Target(second, "cpu").chosen_by_flags():
        results = run(inputs, None, forward)
    assert [call.backend for call in calls] == [first, second]
    assert_served_result(inputs, results, calls)
    return results


def explain(inputs):
    with mock.patch.object(route, "attend", lambda p: (route.explain(p), None, None)):
        return te.attention(**inputs.arguments())


def reasons(explanation, backend, direction):
    chosen = (each for each in explanation.verdicts if each[:2] == (direction, backend))
    return "; ".join(next(chosen).reasons)


def spread_out(inputs, name, axis, stride):
    """Moves an input to a view with that stride. The memory in between is never touched."""
    tensor = inputs.tensors[name]
    strides = list(tensor.stride())
    strides[axis] = stride
    view = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype)
    inputs.tensors[name] = view.copy_(tensor.detach()).requires_grad_()


def with_shared_parts(case):
    """Inputs whose tokens share most of their length, as a deep model's do."""
    inputs = make_inputs(case, "cpu")
    for name, own, shared in (("q", 0.3, 1), ("k", 0.3, 2), ("v", 0.1, 1)):
        tensor = formula.as_bhsd(inputs.tensors[name].detach(), case.format)
        for sequence in inputs.sequences:
            tokens = sequence.queries if name == "q" else sequence.keys
            part = shared * torch.randn(tensor.shape[1], 1, tensor.shape[3])
            rows = own * tensor[tokens.entry, :, tokens.rows] + part
            tensor[tokens.entry, :, tokens.rows] = rows.to(case.dtype)
    return inputs


def with_a_sink(inputs, logit):
    """Makes every query of a bshd batch give key 0 that logit, beyond what the others get."""
    q, k = (inputs.tensors[name].detach() for name in "qk")
    q[..., 0], k[..., 0] = 4, 0
    k[:, 0] = k.mean(1)
    k[:, 0, :, 0] = logit * inputs.case.head_dim**0.5 / 4
    return inputs


def assert_dq_is_as_accurate_as_plain(inputs, results):
    """In the mean, which the first rows of a causal call do not dominate."""
    true, plain = (formula.evaluate(inputs, t)["dq"] for t in (torch.float64, inputs.case.dtype))
    assert (results["dq"] - true).norm() <= 1.5 * (plain - true).norm()


def with_low_scores(case, score=-200.0):
    """Inputs whose scores are all near that one. A key of zeros would outweigh them infinitely."""
    inputs = make_inputs(case, "cpu")
    inputs.tensors["q"].detach()[..., 0] = score * case.head_dim**0.5 / 4
    inputs.tensors["k"].detach()[..., 0] = 4
    return inputs
