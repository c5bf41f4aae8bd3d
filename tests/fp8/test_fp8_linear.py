"""The linear layers' three products in FP8: emulated on the CPU, and on a GPU's scaled product."""

import copy
from functools import partial

import pytest
import torch
from layer_harness import make_layer, output_and_gradients

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm._ops import fp8_product
from transformer_engine_rocm.common.recipe import DelayedScaling, Float8CurrentScaling, Format

RESULTS = ["output", "input gradient", "weight gradient"]
BACKENDS = {"cpu": "emulated", "cuda": "scaled_mm"}
needs_fp8_gpu = pytest.mark.skipif(not te.is_fp8_available(), reason="needs a GPU with FP8")
CURRENT = Float8CurrentScaling()
each_recipe = pytest.mark.parametrize("recipe", [CURRENT, DelayedScaling()], ids=["now", "delayed"])


@pytest.fixture
def device(device):
    if device == "cuda" and not te.is_fp8_available():
        pytest.skip("this GPU has no FP8 products")
    return device


def in_fp8(module, recipe=CURRENT):
    def run(*arguments, **options):
        with te.autocast(recipe=recipe):
            return module(*arguments, **options)

    return run


def rounded(tensor, dtype, is_power_of_2=False):
    limit = torch.finfo(dtype).max
    scale = torch.tensor(limit) / tensor.detach().cpu().abs().max().float()
    scale = scale.log2().floor().exp2() if is_power_of_2 else scale
    return (tensor.detach().cpu().float() * scale).clamp(-limit, limit).to(dtype).double() / scale


def error(got, wanted):
    got, wanted = got.detach().cpu().double(), wanted.detach().cpu().double()
    return float((got - wanted).norm() / wanted.norm())


def check_products(device, dtype, tokens, recipe):
    layer = te.Linear(48, 32, params_dtype=dtype, device=device)
    layer.bias.data.normal_(0, 0.1)
    x = torch.randn(*tokens, 48, dtype=dtype, device=device, requires_grad=True)
    d_out = torch.randn(*tokens, 32, dtype=dtype, device=device) * 1e-2
    with te.record_fp8_products() as calls:
        out = in_fp8(layer, recipe)(x)
        out.backward(d_out)
    assert [call[:2] for call in calls] == [(each, BACKENDS[device]) for each in RESULTS]
    e4m3, gradient_dtype = calls[0].dtypes[0], calls[1].dtypes[0]
    assert "e4m3" in str(e4m3)
    assert recipe.fp8_format is Format.E4M3 or "e5m2" in str(gradient_dtype)

    cast = partial(rounded, is_power_of_2=recipe.use_power_2_scales)
    x8, w8 = cast(x, e4m3).view(-1, 48), cast(layer.weight, e4m3)
    d8 = cast(d_out, e4m3 if recipe.fp8_format is Format.E4M3 else gradient_dtype).view(-1, 32)
    wanted = x8 @ w8.T + layer.bias.cpu(), d8 @ w8, d8.T @ x8, d_out.view(-1, 32).double().sum(0)
    # Hopper sums FP8 products in 14 bits. FP8's own rounding, 4e-2, is far above either.
    bound = max(torch.finfo(dtype).eps, 1e-3 if device == "cuda" else 1e-6)
    for got, true in zip((out, x.grad, layer.weight.grad, layer.bias.grad), wanted, strict=True):
        assert got.dtype == dtype
        assert error(got.view(true.shape), true) < bound
    return calls


@pytest.mark.parametrize(
    ("dtype", "tokens", "recipe"),
    [
        (torch.float32, (16, 4), CURRENT),
        (torch.float32, (7, 3), Float8CurrentScaling(True, Format.E4M3)),
        (torch.bfloat16, (37,), CURRENT),
        (torch.float16, (), CURRENT),
    ],
)
def test_each_product_is_that_of_its_rounded_operands(device, dtype, tokens, recipe):
    check_products(device, dtype, tokens, recipe)


def test_gfx942s_formats(monkeypatch):
    monkeypatch.setattr(fp8_product, "_formats", lambda _: fp8_product._AMD_FORMATS["gfx942"])
    calls = check_products("cpu", torch.float32, (20,), CURRENT)
    assert calls[1].dtypes == (torch.float8_e5m2fnuz, torch.float8_e4m3fnuz)


@pytest.mark.gpu
@each_recipe
@needs_fp8_gpu
def test_a_gpu_agrees_with_the_emulation(recipe):
    emulated = te.Linear(512, 256, params_dtype=torch.bfloat16, device="cpu")
    layers = emulated, copy.deepcopy(emulated).cuda()
    for size in (1, 0.5, 4):  # The last saturates delayed scales.
        x = torch.randn(300, 512).bfloat16() * size
        with te.record_fp8_products() as calls:
            wanted, got = (
                output_and_gradients(in_fp8(each, recipe), each, x.to(each.weight.device))
                for each in layers
            )
        assert [call.backend for call in calls] == ["emulated"] * 3 + ["scaled_mm"] * 3
        assert max(map(error, got[:3], wanted[:3])) < torch.finfo(torch.bfloat16).eps


@each_recipe
def test_a_transformer_layer_stays_near_its_16_bit_results(device, recipe):
    layer = make_layer(num_gqa_groups=2, activation="swiglu", fuse_qkv_params=True).to(device)
    x = torch.randn(40, 2, 64, device=device)
    with torch.autocast(device, torch.bfloat16):
        wanted = output_and_gradients(layer, layer, x)
        for _ in range(2):
            with te.record_fp8_products() as calls:
                got = output_and_gradients(in_fp8(layer, recipe), layer, x)
            assert sorted(call.result for call in calls) == sorted(RESULTS * 4)
            assert [each.dtype for each in got] == [each.dtype for each in wanted]
            assert 0.01 < error(got[0], wanted[0]) < 0.1
            assert max(map(error, got, wanted)) < 0.25


@each_recipe
@pytest.mark.parametrize("poison", [torch.inf, torch.nan])
def test_an_overflow_reaches_the_loss_scaler_and_is_then_forgotten(device, recipe, poison):
    layer = te.Linear(16, 16, bias=False, device=device)
    x, d_out = torch.randn(2, 16, 16, device=device)

    def gradients(x, d_out):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(in_fp8(layer, recipe)(x), (x, layer.weight), d_out)

    before = gradients(x, d_out)
    spoiled = d_out.clone()
    spoiled[3, 5] = poison
    assert not any(each.isfinite().all() for each in gradients(x, spoiled))
    assert not gradients(spoiled, d_out)[1].isfinite().all()
    torch.testing.assert_close(gradients(x, d_out), before, rtol=0, atol=0)


@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_extreme_magnitudes_keep_their_digits(device, size):
    layer = te.Linear(16, 16, bias=False, device=device)
    x = torch.randn(16, 16, device=device) * size
    assert (in_fp8(layer)(x) - layer(x)).abs().max() <= 0.1 * layer(x).abs().max()


@each_recipe
def test_later_microbatches_reuse_the_weights_cast(device, recipe):
    layer = make_layer(num_gqa_groups=2, fuse_qkv_params=True).to(device).self_attention
    run, x = in_fp8(layer, recipe), torch.randn(80, 1, 64, device=device)
    with torch.inference_mode():
        first, short = run(x, is_first_microbatch=True), run(x[:3])
        run(x, is_first_microbatch=True)
        assert error(run(x[:3], is_first_microbatch=False), short) < 1e-3
    state = copy.deepcopy(layer.state_dict())
    layer.proj.weight.data.neg_()
    later = run(x, is_first_microbatch=False)
    later.sum().backward()
    assert torch.equal(later, first)
    for refresh in (layer, run):
        refresh(x, is_first_microbatch=True)
        assert error(run(x, is_first_microbatch=False), first) > 1
    layer.load_state_dict(state)
    assert torch.equal(run(x, is_first_microbatch=False), first)


@pytest.mark.parametrize("keeps_input", [False, True])
def test_main_grad_and_what_is_kept_for_the_backward(device, keeps_input):
    plain = te.Linear(32, 16, device=device)
    fused = te.Linear(
        32, 16, fuse_wgrad_accumulation=True, save_original_input=keeps_input, device=device
    )
    fused.load_state_dict(plain.state_dict())
    fused.weight.main_grad = torch.full_like(fused.weight, torch.nan)
    kept = []
    for is_first, x in zip((True, False), torch.randn(2, 48, 32, device=device), strict=True):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            out = in_fp8(fused)(x, is_first)
        (out.sum() + in_fp8(plain)(x).sum()).backward()
    torch.testing.assert_close(fused.weight.main_grad, plain.weight.grad)
    sizes = [each.element_size() for each in kept if each.numel() == x.numel()]
    assert sizes == [4 if keeps_input else 1] * 2


def test_experts_are_linear_layers_whatever_their_padding(device):
    counts, experts = [5, 0, 16], te.GroupedLinear(3, 32, 16, device=device)
    x = torch.randn(21, 32, device=device)

    def padded(x):
        rows, sizes = te.Fp8Padding(3)(x, counts)
        assert sizes == [16, 0, 16]
        return te.Fp8Unpadding(3)(in_fp8(experts)(rows, sizes), counts)

    def one_by_one(x):
        layer, outs = te.Linear(32, 16, device=device), []
        for n, run in enumerate(x.split(counts)):
            own = {name: getattr(experts, f"{name}{n}") for name in ("weight", "bias")}
            outs.append(in_fp8(torch.func.functional_call)(layer, own, run))
        return torch.cat(outs)

    wanted = output_and_gradients(one_by_one, experts, x)
    assert error(wanted[0], experts(x, counts)) > 0.01
    for function in (padded, partial(in_fp8(experts), m_splits=counts)):
        got = output_and_gradients(function, experts, x)
        torch.testing.assert_close(got, wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("sizes", "dtype", "reason"),
    [((24, 16), torch.float32, "multiples of 16"), ((16, 16), torch.float64, "float64")],
)
def test_what_fp8_cannot_take_runs_as_before_and_says_so(sizes, dtype, reason):
    layer = te.Linear(*sizes, params_dtype=dtype, device="cpu")
    x = torch.randn(16, sizes[0], dtype=dtype)
    with te.record_fp8_products() as calls, pytest.warns(UserWarning, match=reason):
        assert torch.equal(in_fp8(layer)(x), layer(x))
    assert calls == [("output", "plain", (dtype, dtype))]


def test_a_recipe_may_leave_the_linear_layers_alone():
    layer, x = te.Linear(16, 16, device="cpu"), torch.randn(16, 16)
    for kind in (DelayedScaling, Float8CurrentScaling):
        assert torch.equal(in_fp8(layer, kind(fp8_dpa=True, fp8_linear=False))(x), layer(x))


@pytest.mark.parametrize("recipe", [CURRENT, DelayedScaling(margin=2)], ids=["now", "delayed"])
def test_a_compiled_layer_scales_by_its_current_tensors(device, recipe):
    torch.compiler.reset()
    layer = te.Linear(32, 48, device=device)
    compile = partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=True)
    # The block is inside the graph for one recipe, and around it for the other.
    compiled = compile(in_fp8(layer)) if recipe is CURRENT else in_fp8(compile(layer), recipe)
    for tokens in (21, 37):
        x = torch.randn(tokens, 32, device=device) * tokens
        with te.record_fp8_products() as calls:
            got = output_and_gradients(compiled, layer, x)
        assert [call.backend for call in calls] == [BACKENDS[device]] * 3
        assert max(map(error, got, output_and_gradients(in_fp8(layer), layer, x))) < 1e-3


@pytest.mark.gpu
@needs_fp8_gpu
def test_delayed_scales_move_in_a_cuda_graph():
    graphed = te.Linear(64, 32, device="cuda")
    eager, x = copy.deepcopy(graphed), torch.randn(48, 64, device="cuda")

    def step(layer):
        out = in_fp8(layer, DelayedScaling())(x)
        return out.detach(), *torch.autograd.grad(out.square().sum(), layer.weight)

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(graphed)
    torch.cuda.synchronize()
    step(eager)
    with torch.cuda.graph(graph, stream=stream):
        results = step(graphed)
    for _ in range(3):
        x *= 3
        graph.replay()
        assert max(map(error, results, step(eager))) < 1e-3
