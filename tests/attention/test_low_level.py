"""`cpp_extensions.fused_attn`: single passes with Transformer Engine's arguments."""

import pytest
import torch
from judge import Case, Target, assert_ran, assert_result, make_inputs, unwritten_is_nan

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.pytorch.cpp_extensions.fused_attn import (
    FusedAttnBackend,
    fused_attn_bwd,
    fused_attn_fwd,
)


class Passes:
    """Calls the two functions on a case's inputs."""

    def __init__(self, case, device, qkv_layout="bshd_bshd_bshd"):
        self.inputs = inputs = make_inputs(case, device)
        lengths = inputs.length_arguments
        self.backend = FusedAttnBackend["CK" if device == "cpu" else "AOTriton"]
        self.leading = [
            *inputs.pairs_shape[2:],
            lengths["cu_seqlens_q"],
            lengths["cu_seqlens_kv"],
            *(inputs.tensors[name] for name in "qkv"),
        ]
        self.options = {
            "cu_seqlens_q_padded": lengths.get("cu_seqlens_q_padded"),
            "cu_seqlens_kv_padded": lengths.get("cu_seqlens_kv_padded"),
            "attn_scale": case.scale,
            "dropout": case.dropout,
            "qkv_layout": qkv_layout,
            "attn_bias_type": case.bias_type,
            "attn_mask_type": case.mask_type,
            "softmax_type": case.softmax_type,
            "window_size": case.window or (-1, -1),
        }

    def forward(self, is_training=True, **options):
        tensors = self.inputs.tensors
        sinks = tensors["sinks"].view(1, -1, 1, 1) if "sinks" in tensors else None
        options = self.options | {"softmax_offset": sinks} | options
        dtype, bias = self.inputs.case.dtype, tensors.get("bias")
        return fused_attn_fwd(is_training, *self.leading, dtype, self.backend, bias, **options)

    def backward(self, out, aux, **options):
        d_out, options = self.inputs.d_out, self.options | options
        return fused_attn_bwd(
            *self.leading, out, d_out, out.dtype, None, aux, self.backend, **options
        )

    def judge(self, out, gradients, **others):
        names = ("dq", "dk", "dv", "dbias", "dsinks")
        results = {n: g for n, g in zip(names, gradients, strict=True) if g is not None}
        assert results.keys() == {f"d{name}" for name in self.inputs.tensors}
        if "dsinks" in results:
            results["dsinks"] = results["dsinks"][0, :, 0, 0]
        assert_result(self.inputs, {"out": out, **results, **others})


PADDED = Case(mask_type="padding_causal", window=(30, 0))


@pytest.mark.parametrize("layout", ["3hd", "h3d", "2hd", "h2d", "separate"])
@pytest.mark.parametrize("rows", ["sb", "bs", "t"])
def test_every_layout(general_target, rows, layout):
    name = f"{rows}hd_{rows}hd_{rows}hd" if layout == "separate" else f"{rows}{layout}"
    name = f"{rows}hd_{name}" if "2" in layout else name
    case = PADDED.but(format=f"{rows}hd", layout=layout, gaps=True, dtype=torch.float16)
    passes = Passes(case, general_target.device, name)
    with te.record_attention() as calls, unwritten_is_nan():
        out, aux = passes.forward()
        gradients = passes.backward(out, aux)
    assert_ran(calls, general_target.backend)
    assert aux[0].shape == ((len(out), 4, 1) if rows == "t" else (2, 4, 83, 1))
    passes.judge(out, gradients, lse=aux[0][..., 0])
    buffers = {gradient.untyped_storage().data_ptr() for gradient in gradients[:3]}
    assert len(buffers) == (1 if "3" in layout else 2 if "2" in layout else 3)


def test_queries_and_keys_in_different_formats(device):
    passes = Passes(PADDED, device, "bshd_sbhd_sbhd")
    passes.leading[-2:] = [tensor.transpose(0, 1) for tensor in passes.leading[-2:]]
    out, aux = passes.forward()
    dq, dk, dv, *rest = passes.backward(out, aux)
    passes.judge(out, (dq, dk.transpose(0, 1), dv.transpose(0, 1), *rest))


@pytest.mark.parametrize("softmax_type", ["off-by-one", "learnable"])
def test_aux_carries_the_dropout_state_bias_and_sinks(device, softmax_type):
    case = PADDED.but(dropout=0.2, bias_type="post_scale_bias", softmax_type=softmax_type)
    passes = Passes(case, device)
    out, aux, max_logit = passes.forward(return_max_logit=True)
    assert [tuple(tensor.shape) for tensor in aux[1:]] == [(2,), (1, 4, 83, 83), (1, 4, 1, 1)]
    passes.inputs.rng_state = aux[1]
    passes.judge(out, passes.backward(out, aux, deterministic=True), max_logit=max_logit)


def test_dropout_takes_a_generator_and_needs_training(device):
    passes = Passes(PADDED.but(dropout=0.5), device)
    first, second = (
        passes.forward(rng_gen=torch.Generator(device).manual_seed(1))[0] for _ in range(2)
    )
    undropped = passes.forward(dropout=0.0)[0]
    assert torch.equal(first, second) and not torch.equal(first, undropped)
    assert torch.equal(passes.forward(is_training=False)[0], undropped)


def test_backward_overwrites_the_buffers_that_it_is_given(device):
    passes = Passes(PADDED, device)
    out, aux = passes.forward()
    dq, dv = out.new_full((*out.shape[:2], 2, *out.shape[2:]), torch.nan).unbind(2)
    gradients = passes.backward(out, aux, dq=dq, dv=dv)
    assert gradients[0] is dq and gradients[2] is dv
    passes.judge(out, gradients)


def test_backward_fills_a_buffer_whose_last_axis_is_strided(device):
    passes = Passes(PADDED, device)
    out, aux = passes.forward()
    dk = out.new_full(out.mT.shape, torch.nan).mT
    gradients = passes.backward(out, aux, dk=dk)
    assert gradients[1] is dk
    passes.judge(out, gradients)


def test_backward_refuses_a_buffer_that_is_in_use():
    passes = Passes(PADDED, "cpu")
    out, aux = passes.forward()
    with pytest.raises(ValueError, match="dq shares memory with o"):
        passes.backward(out, aux, dq=out)
    buffer = torch.empty_like(out)
    with pytest.raises(ValueError, match="dv shares memory with dk"):
        passes.backward(out, aux, dk=buffer, dv=buffer)


def test_backward_takes_a_log_sum_exp_from_elsewhere(device):
    passes = Passes(PADDED, device)
    out, (lse, rng_state) = passes.forward()
    passes.judge(out, passes.backward(out, [lse.clone(), rng_state]))
    halved = passes.backward(out, [lse.add_(torch.tensor(2.0).log()), rng_state])
    passes.judge(out, [*(2 * gradient for gradient in halved[:3]), None, None])


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"dq": torch.zeros(1, dtype=torch.bfloat16)}, ValueError, r"dq has shape \[1\]"),
        ({"dk": torch.zeros(2, 83, 4, 64)}, TypeError, "dk has dtype torch.float32"),
        ({"dv": torch.zeros(64).bfloat16().expand(2, 83, 4, 64)}, ValueError, "dv has strides"),
        ({"attn_bias_type": "post_scale_bias"}, ValueError, "aux_ctx_tensors has 2 entries"),
        ({"qkv_layout": "bhsd"}, ValueError, "qkv_layout is 'bhsd'"),
        ({"qkv_layout": "paged_kv_bshd_bshd_bshd"}, NotImplementedError, "paged"),
        ({"dp_quantizer": object()}, NotImplementedError, "dp_quantizer"),
    ],
)
def test_bad_backward_arguments(options, error, message):
    passes = Passes(PADDED, "cpu")
    with pytest.raises(error, match=message):
        passes.backward(*passes.forward(), **options)


def test_backend_that_cannot_run_gives_its_reason():
    passes = Passes(PADDED, "cpu")
    passes.backend = FusedAttnBackend["AOTriton"]
    with pytest.raises(ValueError, match="aotriton: runs only on GPUs"):
        passes.forward()
    passes.backend = FusedAttnBackend["No_Backend"]
    with pytest.raises(ValueError, match="fused_attention_backend is -1"):
        passes.forward()


@pytest.mark.parametrize("flag, index", [("FWD", 0), ("BWD", 1)])
def test_v3_flags_choose_between_the_versions_of_ck(monkeypatch, flag, index):
    Target("ck-v3", "cpu").or_skip()
    monkeypatch.setenv(f"NVTE_CK_USES_{flag}_V3", "0")
    passes = Passes(PADDED, "cpu")
    with te.record_attention() as calls:
        passes.backward(*passes.forward())
    assert (calls[index].backend, calls[1 - index].backend) == ("ck-v2", "ck-v3")


def test_lengths_need_a_padding_mask_type(device):
    x = torch.randn(6, 2, 1, 8, device=device)
    lengths = torch.tensor([0, 2, 8], dtype=torch.int32, device=device)
    out, _ = fused_attn_fwd(
        False, 6, 6, lengths, lengths, x, x, x, x.dtype, None, attn_mask_type="causal"
    )
    assert torch.equal(out, te.attention(x, x, x))


def test_no_backend_value_follows_the_flags(monkeypatch):
    passes = Passes(PADDED, "cpu")
    passes.backend = None
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    with pytest.raises(ValueError, match="NVTE_FUSED_ATTN=0"):
        passes.forward()
