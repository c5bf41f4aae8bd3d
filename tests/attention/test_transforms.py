"""`torch.func`, forward mode and tensor subclasses."""

import pytest
import torch
from judge import Case, assert_ran, assert_result, make_inputs, run
from torch.autograd import forward_ad
from torch.func import functional_call, grad, hessian, jacrev, vmap
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map_only

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.pytorch.cpp_extensions import fused_attn_bwd, fused_attn_fwd

TRANSFORMS = {
    "grad": lambda f: lambda x, bias: grad(f, (0, 1))(x[0], bias),
    "vmap": lambda f: vmap(f, (0, None)),
    "per-sample gradients": lambda f: vmap(grad(f, (0, 1)), (0, None)),
    "grad of vmap": lambda f: grad(lambda *both: vmap(f, (0, None))(*both).sum(), (0, 1)),
    "jacrev": lambda f: jacrev(vmap(f, (0, None))),
}


def loss(backend):
    def ours(x, bias):
        biased = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias}
        return te.attention(x, x, x, qkv_format="bhsd", backend=backend, **biased).square().sum()

    return ours


def plain_loss(x, bias):
    future = torch.ones(bias.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
    return ((x @ x.mT / 4 + bias).masked_fill(future, -torch.inf).softmax(3) @ x).square().sum()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_run_the_fused_kernels(general_target, name):
    x = torch.randn(3, 2, 2, 8, 16, device=general_target.device)
    bias = torch.randn(1, 2, 8, 8, device=x.device)
    with te.record_attention() as calls:
        results = TRANSFORMS[name](loss(None))(x, bias)
    assert {call.backend for call in calls} == {general_target.backend}
    assert_close(results, TRANSFORMS[name](plain_loss)(x, bias))


@pytest.mark.parametrize("backend", [None, "unfused"])
def test_a_compiled_transform(backend):
    torch.compiler.reset()
    x, bias = torch.randn(2, 2, 8, 16), torch.randn(1, 2, 8, 8)
    compiled = torch.compile(grad(loss(backend)), backend="aot_eager", fullgraph=True)
    assert_close(compiled(x, bias), grad(plain_loss)(x, bias))


def test_pytorchs_kernels_under_a_transform():
    x = torch.randn(2, 2, 8, 16)
    ours = grad(lambda x: te.attention(x, x, x, qkv_format="bhsd", backend="flash").square().sum())
    assert_close(ours(x), grad(plain_loss)(x, torch.zeros(8, 8)))


def test_a_layers_per_sample_gradients():
    layer = te.TransformerLayer(32, 64, 2, device="cpu").eval()
    weights, samples = dict(layer.named_parameters()), torch.randn(3, 8, 1, 32)
    together = vmap(grad(lambda w, x: functional_call(layer, w, (x,)).square().sum()), (None, 0))(
        weights, samples
    )
    alone = torch.autograd.grad(layer(samples[1]).square().sum(), list(weights.values()))
    assert_close(tuple(each[1] for each in together.values()), alone)


def test_each_sample_draws_its_own_dropout_mask_if_asked():
    x = torch.randn(8, 1, 1, 16).expand(2, -1, -1, -1, -1)
    for randomness in ("same", "different"):
        out = vmap(lambda x: te.attention(x, x, x, attention_dropout=0.5), randomness=randomness)(x)
        assert torch.equal(*out) == (randomness == "same")


@pytest.mark.filterwarnings("ignore:Attention falls back")
def test_forward_mode_goes_to_the_unfused_backend():
    x, bias = torch.randn(1, 1, 3, 16), torch.randn(1, 1, 3, 3)
    assert_close(hessian(loss(None))(x, bias), hessian(plain_loss)(x, bias))
    with forward_ad.dual_level(), te.record_attention() as calls:
        dual = forward_ad.make_dual(bias, torch.randn_like(bias))
        assert_close(
            *(forward_ad.unpack_dual(f(x, dual)).tangent for f in (loss(None), plain_loss))
        )
        loss(None)(x, bias)
        with pytest.raises(ValueError, match="no forward-mode derivative"):
            loss("ck")(x, dual)
    assert [call.backend for call in calls] == ["unfused", "ck-v2"]


EVERYTHING = Case(
    torch.float32,
    format="thd",
    queries=9,
    head_dim=8,
    mask_type="padding",
    gaps=True,
    mask_shape="b1qk",
    softmax_type="learnable",
    dropout=0.1,
)


@pytest.mark.parametrize(
    "case",
    [EVERYTHING.but(bias_type="post_scale_bias"), EVERYTHING.but(bias_type="alibi", slopes="h")],
    ids=["bias", "alibi"],
)
def test_any_tensor_may_be_a_subclass_without_memory(case):
    inputs = make_inputs(case.but(gradients=()), "cpu")
    arguments, expected = inputs.arguments(), run(inputs, None)["out"]
    for name, tensor in arguments.items():
        if torch.is_tensor(tensor):
            out = te.attention(**arguments | {name: TwoTensor(tensor, tensor.clone())})
            assert torch.equal(out.a, expected) and torch.equal(out.b, expected), name


def test_subclasses_in_single_passes():
    inputs = make_inputs(Case(queries=9, head_dim=8), "cpu")
    q, k, v, d_out = (
        TwoTensor(t.detach(), t.detach().clone()) for t in (*inputs.tensors.values(), inputs.d_out)
    )
    options = {"qkv_layout": "bshd_bshd_bshd", "attn_mask_type": "no_mask"}
    with te.record_attention() as calls:
        out, aux = fused_attn_fwd(True, 9, 9, None, None, q, k, v, q.dtype, None, **options)
        dq, dk, dv, *_ = fused_attn_bwd(
            9, 9, None, None, q, k, v, out, d_out, q.dtype, None, aux, None, **options
        )
    assert_ran(calls[::2], None)
    results = {"out": out, "dq": dq, "dk": dk, "dv": dv}
    assert_result(inputs, tree_map_only(TwoTensor, lambda both: both.b, results))
