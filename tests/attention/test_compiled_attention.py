"""torch.compile, fake tensors and the operators' registration."""

import pytest
import torch
from judge import Case, assert_ran, assert_result, make_inputs, run
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import transformer_engine_rocm.pytorch as te

PACKED = Case(format="thd", mask_type="padding_causal", batch=3, gaps=True, layout="3hd")
CASES = {
    "causal": Case(mask_type="causal", layout="joined_heads", kv_heads=2),
    "packed": PACKED.but(window=(20, 0), lse=True, max_logit=True),
    "everything": Case(
        mask_type="padding",
        padding="holes",
        keys=50,
        bias_type="post_scale_bias",
        softcap=9.0,
        scale=0.2,
        softmax_type="learnable",
    ),
    "alibi": Case(mask_type="arbitrary", bias_type="alibi", slopes="h", head_dim_v=32),
}


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    "backend, name",
    [(None, name) for name in CASES]
    + [("flash", "causal"), ("unfused", "packed"), ("unfused", "everything")],
)
def test_one_graph_serves_every_length(backend, name):
    compiled = torch.compile(te.attention, backend="aot_eager", fullgraph=True, dynamic=True)
    for queries, stance in ((83, "default"), (131, "fail_on_recompile")):
        inputs = make_inputs(CASES[name].but(queries=queries), "cpu")
        with te.record_attention() as calls, torch.compiler.set_stance(stance):
            results = run(inputs, backend, compiled)
        assert_ran(calls, backend)
        assert_result(inputs, results)


def test_one_token_with_grouped_heads(device):
    case = Case(batch=1, heads=12, kv_heads=2, queries=1, keys=4096, head_dim=16)
    inputs = make_inputs(case, device)
    compiled = torch.compile(te.attention, backend="aot_eager", fullgraph=True)
    with te.record_attention() as calls:
        results = run(inputs, None, compiled)
    assert_ran(calls, None)
    assert_result(inputs, results)


@pytest.mark.parametrize("memory_budget", [1.0, 0.0])
@pytest.mark.parametrize("recomputes", [False, True])
def test_inductor_keeps_one_dropout_mask_for_both_passes(device, recomputes, memory_budget):
    inputs = make_inputs(Case(mask_type="causal", layout="h3d", dropout=0.3), device)
    module = te.DotProductAttention(4, 64, None, 0.3, "bshd")
    compiled = torch.compile(module, fullgraph=True, dynamic=True)

    def through_module(q, k, v, **unused):
        return compiled(q, k, v, checkpoint_core_attention=recomputes).view_as(q)

    seeds = []
    with torch._functorch.config.patch(activation_memory_budget=memory_budget):
        for _ in range(2):
            with te.record_attention() as calls:
                results = run(inputs, None, through_module)
            assert calls[-1].direction == "backward"
            inputs.rng_state = calls[0].rng_state
            seeds.append(inputs.rng_state.tolist())
            assert_result(inputs, results)
    assert seeds[0] != seeds[1]


def test_family_is_fixed_at_trace_time_and_the_kernel_per_call(monkeypatch):
    x = torch.randn(8, 2, 2, 16)
    compiled = torch.compile(te.DotProductAttention(2, 16), backend="aot_eager", fullgraph=True)
    compiled(x, x, x)
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    with te.record_attention() as calls:
        compiled(x, x, x)
    assert_ran(calls, "ck-v2", ["forward"])
    monkeypatch.delenv("NVTE_FUSED_ATTN")
    monkeypatch.setenv("NVTE_FUSED_ATTN_CK", "0")
    with pytest.raises(ValueError, match="NVTE_FUSED_ATTN_CK"):
        compiled(x, x, x)

    torch.compiler.reset()
    compiled(x, x, x)
    monkeypatch.delenv("NVTE_FUSED_ATTN_CK")
    with te.record_attention() as calls:
        compiled(x, x, x)
    assert_ran(calls, "flash", ["forward"])


def test_warnings_and_autocast_do_not_break_the_graph(monkeypatch):
    monkeypatch.setattr("transformer_engine_rocm._base.tracing._warned", set())
    monkeypatch.setenv("NVTE_FUSED_ATTN", "0")
    x = torch.randn(8, 2, 2, 16)
    compiled = torch.compile(te.attention, backend="aot_eager", fullgraph=True, dynamic=True)
    with pytest.warns(UserWarning) as caught, torch.autocast("cpu"):
        assert compiled(x, x, x, window_size=(2, 2)).dtype == torch.bfloat16
    messages = " ".join(str(warning.message) for warning in caught)
    assert "window_size is read as" in messages and "falls back to the unfused" in messages


def test_bad_argument_under_compile_is_still_a_value_error():
    x = torch.randn(8, 2, 2, 16)
    with pytest.raises(ValueError, match="attn_mask_type is 'casual'"):
        torch.compile(te.attention, backend="eager")(x, x, x, attn_mask_type="casual")


@pytest.mark.parametrize("backend", [None, "flash", "unfused"])
def test_fake_tensors(backend):
    with FakeTensorMode(), te.record_attention() as calls:
        x = torch.empty(8, 2, 2, 16, requires_grad=True)
        out = te.DotProductAttention(2, 16, backend=backend)(x, x, x)
        out.sum().backward()
    assert out.shape == (8, 2, 32) and x.grad.shape == x.shape and not calls


class OurOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "transformer_engine_rocm":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize(
    "backend, case",
    [
        (None, CASES["causal"]),
        (None, PACKED.but(gaps=False, dropout=0.2, bias_type="pre_scale_bias", bias_shape="1h11")),
        (None, Case(bias_type="post_scale_bias", softmax_type="learnable", lse=True)),
        ("unfused", Case()),
    ],
    ids=["causal", "packed", "bias-sinks", "report"],
)
def test_opcheck(device, backend, case):
    inputs = make_inputs(case.but(queries=12, head_dim=16, dtype=torch.float32), device)
    with OurOperators() as seen:
        results = run(inputs, backend)
    assert_result(inputs, results)
    (forward, forward_arguments), (backward, backward_arguments) = seen.calls
    torch.library.opcheck(forward, forward_arguments)
    detached = [each.detach() if torch.is_tensor(each) else each for each in backward_arguments]
    torch.library.opcheck(backward, tuple(detached))


class DocumentsFromPositions(torch.nn.Module):
    def forward(self, x, positions):
        starts = (positions == 0).nonzero()[:, 0].int()
        torch._check(torch.jit.is_tracing() or starts.shape[0] >= 1)
        cu_seqlens = torch.cat([starts, starts.new_full((1,), x.shape[0])])
        options = {"qkv_format": "thd", "attn_mask_type": "padding_causal"}
        return te.attention(x, x, x, cu_seqlens_q=cu_seqlens, **options)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("tracer", ["compile", "export", "jit"])
def test_a_number_of_sequences_that_depends_on_data(tracer):
    model, x = DocumentsFromPositions(), torch.randn(12, 2, 16)
    inputs = x, torch.arange(12) % 7
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        traced = {
            "compile": lambda: torch.compile(model, backend="eager", fullgraph=True),
            "export": lambda: torch.export.export(model, inputs).module(),
            "jit": lambda: torch.jit.trace(model, inputs),
        }[tracer]()
        with te.record_attention() as calls:
            assert torch.equal(traced(*inputs), model(*inputs))
    assert [call.backend for call in calls] == ["ck-v2"] * 2
