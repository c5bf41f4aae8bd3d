"""Megatron-core's Transformer Engine spec, split in every way, against its local spec unsplit."""

import importlib.util
import multiprocessing
import re

import pytest
import torch
from megatron_models import (
    LLAMA,
    MLA,
    MOE,
    backward,
    batch,
    build,
    own_tokens,
    split,
    with_main_grads,
)

import transformer_engine_rocm.pytorch as te

pytestmark = [
    pytest.mark.skipif(not importlib.util.find_spec("megatron"), reason="needs megatron-core"),
    pytest.mark.xdist_group("clients"),
]

TP = {"tensor_model_parallel_size": 2}
SP = TP | {"sequence_parallel": True}
CP = {"context_parallel_size": 2}
EP = {"expert_model_parallel_size": 2}
BF16 = {"dtype": torch.bfloat16}
PACKED = {"offsets": [0, 8, 20, 32]}
WINDOW = {"window_size": (5, 0)}
FULL = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
# Of the loss and of each gradient, relative to its norm. Both specs round, each in its own way.
BOUNDS = {torch.float32: (1e-5, 1e-4), torch.bfloat16: (5e-3, 6e-2)}
DELAYED = {"fp8": "hybrid", "fp8_recipe": "delayed", "fp8_amax_history_len": 4}
TENSORWISE = {"fp8": "hybrid", "fp8_recipe": "tensorwise"}
FP8_BOUNDS = (2e-2, 0.3)  # Against 16 bits or more, with e5m2's two fraction bits


def selective(*modules):
    return {"recompute_granularity": "selective", "recompute_modules": list(modules)}


def sizes_in(options):
    return {name: size for name, size in options.items() if name.endswith("parallel_size")}


def local_name(name):
    """The local spec's norms and experts are modules of their own, counted from the first rank."""
    from megatron.core import parallel_state

    for fused, norm in {
        "self_attention.linear_qkv": "input_layernorm",
        "mlp.linear_fc1": "pre_mlp_layernorm",
        "linear_q_up_proj": "q_layernorm",
        "linear_kv_up_proj": "kv_layernorm",
    }.items():
        name = name.replace(f"{fused}.layer_norm_", f"{norm}.")
    first = parallel_state.get_expert_model_parallel_rank() * 2
    return re.sub(
        r"experts\.(linear_fc.)\.(weight|bias)(\d)",
        lambda match: f"experts.local_experts.{first + int(match[3])}.{match[1]}.{match[2]}",
        name,
    )


def share_of(whole, name, parameter, is_gated):
    from megatron.core import parallel_state

    rank = parallel_state.get_tensor_model_parallel_rank()
    for axis, (size, own) in enumerate(zip(whole.shape, parameter.shape, strict=True)):
        if size != own:
            # Without the label, Megatron's gradient norm would count only the first rank's share.
            assert parameter.tensor_model_parallel, name
            parts = whole.chunk(2 if is_gated and "fc1" in name else 1, axis)
            return torch.cat([part.chunk(2, axis)[rank] for part in parts], axis)
    return whole


def relative_error(got, wanted):
    return float((got.double() - wanted.double()).norm() / wanted.double().norm().clamp_min(1e-9))


def compare(device, offsets=None, **options):
    from megatron.core.transformer.enums import AttnBackend

    batches = [batch(seed, device, offsets, options.get("window_size")) for seed in (0, 1)]
    if "attention_backend" in options:
        options["attention_backend"] = AttnBackend[options["attention_backend"]]
    split(device)
    unsplit = {name: value for name, value in options.items() if "parallel" not in name}
    reference = build("local", device, **unsplit | {"recompute_granularity": None, "fp8": None})
    wholes = dict(reference.named_parameters())
    for whole in wholes.values():  # Zero biases and unit scales would hide mistakes.
        whole.data.add_(torch.randn_like(whole), alpha=0.1 * (whole.ndim == 1))
        torch.distributed.broadcast(whole.data, 0)
    wanted = sum(reference(**inputs).float().mean() for inputs in batches) / 2
    wanted.backward()

    split(device, **sizes_in(options))
    model = build("te", device, **options)
    assert isinstance(model.decoder.layers[0].self_attention.linear_proj, te.Linear)
    parameters, is_gated = dict(model.named_parameters()), model.config.gated_linear_unit
    for name, parameter in parameters.items():
        parameter.data.copy_(share_of(wholes[local_name(name)], name, parameter, is_gated))
    with te.record_attention() as calls, te.record_fp8_products() as products:
        got = backward(with_main_grads(model), [own_tokens(each, offsets) for each in batches])
    assert {call.direction for call in calls} == {"forward", "backward"}
    assert {call.backend for call in calls} <= {"ck-v2", "ck-v3", "aotriton"}

    assert len({call.result for call in products}) == (3 if model.config.fp8 else 0)

    loss_bound, gradient_bound = FP8_BOUNDS if products else BOUNDS[model.config.params_dtype]
    assert relative_error(got, wanted.detach().cpu()) < loss_bound
    for name, parameter in parameters.items():
        gradient = share_of(wholes[local_name(name)].grad, name, parameter, is_gated)
        assert relative_error(parameter.main_grad, gradient) < gradient_bound, name


CASES = {
    "gpt": {},
    "gpt, unfused accumulation, tp": TP | {"gradient_accumulation_fusion": False},
    "gpt, sp, qk norms": SP | {"qk_layernorm": True},
    "gpt, sp, initialised on the host": SP | {"use_cpu_initialization": True},
    "gpt, sinks, tp": TP | {"softmax_type": "learnable"},
    "llama, bf16, sp, recomputed": LLAMA | BF16 | SP | FULL,
    "llama, cp": LLAMA | CP | selective("core_attn", "layernorm", "mlp"),
    "llama, cp by heads, window": LLAMA | CP | WINDOW | {"cp_comm_type": "a2a"},
    "llama, cp, packed": LLAMA | CP | PACKED,
    "llama, flash, packed, window": LLAMA | PACKED | WINDOW | FULL | {"attention_backend": "flash"},
    "mla, sp": MLA | SP | selective("mla_up_proj"),
    "mla, cp": MLA | CP,
    "moe, ep": MOE | EP | selective("moe_act"),
    "moe, sp": MOE | SP,
    "moe, sp, a layer for each expert": MOE | SP | {"moe_grouped_gemm": False},
    "gpt, tensorwise, sp": TENSORWISE | SP,
    "llama, delayed, cp": LLAMA | DELAYED | CP,
}


@pytest.mark.parametrize("case", CASES)
def test_the_loss_and_every_gradient_are_the_local_specs(under_run, case):
    under_run(2).run(compare, "cpu", **CASES[case])


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, LLAMA | PACKED | WINDOW, MLA], ids=["gpt", "llama", "mla"])
def test_bf16_on_a_gpu(under_run, options):
    under_run(1).run(compare, "cuda", **options | BF16)


def trainer(device, options, is_distributed=True):
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    split(device, **sizes_in(options))
    model = with_main_grads(
        build("te", device, **options | BF16),
        use_distributed_optimizer=is_distributed,
        overlap_grad_reduce=is_distributed,
    )
    config = OptimizerConfig(
        lr=3e-3, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=is_distributed
    )
    optimizer = get_megatron_optimizer(config, [model], use_gloo_process_groups=False)

    def step():
        optimizer.zero_grad()
        model.module.set_is_first_microbatch()  # As its schedules do.
        loss = backward(model, [own_tokens(batch(seed, device)) for seed in (0, 1)])
        assert optimizer.step()[0]
        return float(loss)

    return model.module, optimizer, step


def resume(folder, options, *other_options):
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    # It would spawn this helper, which takes longer than the rest of the test.
    filesystem_async._results_queue = multiprocessing.get_context("fork").Manager().Queue()

    def state(model, optimizer, **loading):
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        metadata = {"distrib_optim_sharding_type": "fully_reshardable", "dp_cp_group": group}
        weights = model.sharded_state_dict(metadata=metadata)
        moments = optimizer.sharded_state_dict(weights, metadata=metadata, **loading)
        return {"model": weights, "optimizer": moments}

    model, optimizer, step = trainer("cpu", options)
    first = [step() for _ in range(3)]
    dist_checkpointing.save(state(model, optimizer), folder)
    wanted = [step() for _ in range(2)]
    assert wanted[-1] < 0.8 * first[0]
    for each in (options, *other_options):
        model, optimizer, step = trainer("cpu", each)
        loaded = dist_checkpointing.load(state(model, optimizer, is_loading=True), folder)
        model.load_state_dict(loaded["model"])
        optimizer.load_state_dict(loaded["optimizer"])
        assert [step() for _ in range(2)] == pytest.approx(wanted, 0 if each is options else 1e-2)


@pytest.mark.parametrize(
    "splits", [(LLAMA | SP, LLAMA | CP), (MOE | EP | DELAYED,)], ids=["llama", "moe in fp8"]
)
def test_the_distributed_optimizer_resumes(under_run, tmp_path, splits):
    under_run(2).run(resume, str(tmp_path), *splits)


def train(device, steps, options, recipes):
    def losses(recipe):
        *_, step = trainer(device, options | recipe, is_distributed=False)
        with te.record_fp8_products() as products:
            values = [step() for _ in range(steps)]
        backend = "emulated" if device == "cpu" else "scaled_mm"
        assert {call.backend for call in products} == ({backend} if recipe else set())
        return values

    wanted = losses({})
    assert wanted[-1] < 0.6 * wanted[0], wanted
    for recipe in recipes:
        assert losses(recipe) == pytest.approx(wanted, abs=0.03 * wanted[0])


def test_fp8_follows_bf16(under_run):
    under_run(2).run(train, "cpu", 8, SP, [DELAYED, TENSORWISE])


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, MOE], ids=["gpt", "moe"])
def test_it_trains_on_a_gpu_in_bf16_and_fp8(under_run, options):
    recipes = [DELAYED, TENSORWISE] if te.is_fp8_available() else []
    under_run(1).run(train, "cuda", 12, options, recipes)


def repeat_in_fp8(options, recomputation):
    results = []
    for each in (options, options | recomputation):
        torch.manual_seed(0)
        model, _, step = trainer("cpu", each, is_distributed=False)
        results.append([step(), step(), *(each.main_grad for each in model.parameters())])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("options", "recomputation"),
    [
        (LLAMA | SP | DELAYED, FULL),
        (MLA | DELAYED | {"q_lora_rank": 32}, selective("mla_up_proj")),
        (MOE | EP | TENSORWISE, selective("moe_act", "layernorm")),
    ],
    ids=["whole layers", "mla", "moe"],
)
def test_recomputation_changes_nothing_in_fp8(under_run, options, recomputation):
    under_run(2).run(repeat_in_fp8, options, recomputation)


def repeat_dropout():
    gradients = []
    for recomputation in ({}, FULL):
        split("cpu", **TP)
        model = build("te", "cpu", attention_dropout=0.3, hidden_dropout=0.3, **TP | recomputation)
        backward(with_main_grads(model), [batch(0, "cpu"), batch(1, "cpu")])
        gradients.append([parameter.main_grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)


def test_recomputation_repeats_dropout(under_run):
    under_run(2).run(repeat_dropout)


def refuse():
    split("cpu")
    for option, options in {
        "fp8_param=False": {"fp8": "hybrid", "fp8_param": True},
        "moe_router_fusion=False": MOE | {"moe_router_fusion": True},
    }.items():
        with pytest.raises(NotImplementedError, match=option):
            build("te", "cpu", **options)(**batch(0, "cpu"))


def rotate_by_flash_attn():
    from megatron.core.models.common.embeddings import rope_utils

    t, angles = torch.randn(6, 2, 3, 8), torch.randn(6, 4)
    cos, sin = angles.cos()[:, None, None], angles.sin()[:, None, None]
    first, second = t.chunk(2, -1)
    wanted = torch.cat([first * cos - second * sin, second * cos + first * sin], -1)
    assert rope_utils.apply_rotary_emb_flash.__module__.startswith("transformer_engine_rocm")
    got = rope_utils.apply_rotary_pos_emb_with_cos_sin(t, angles.cos(), angles.sin())
    torch.testing.assert_close(got, wanted)


def test_its_decoding_rotates_with_our_flash_attn_layer(under_run):
    under_run(1).run(rotate_by_flash_attn)


def test_what_we_lack_raises_and_names_the_option(under_run):
    under_run(2).run(refuse)
