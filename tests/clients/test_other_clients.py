"""Other libraries' own code, on the names that `run` gives them."""

import importlib.util
import os
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from judge import FUSED

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm import _aliases

pytestmark = pytest.mark.xdist_group("clients")


def needs(package):
    """Importing it here, outside `run`, would only cost time."""
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def small_model():
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.LayerNorm(32))
    x = torch.randn(16, 16)
    return model, x, model(x)


def check_converted(model, out, wanted):
    assert [type(each) for each in model] == [te.Linear, te.LayerNorm]
    assert 0.005 < (out - wanted).norm() / wanted.norm() < 0.1  # FP8's rounding
    out.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def with_accelerate():
    from accelerate import Accelerator, utils

    Accelerator(cpu=True)
    model, x, wanted = small_model()
    with torch.no_grad():
        utils.convert_model(model)
    assert not utils.is_transformer_engine_mxfp8_available()
    recipe = utils.TERecipeKwargs(interval=2, fp8_format="E4M3")
    check_converted(model, utils.apply_fp8_autowrap(model.cpu(), recipe)(x), wanted)


@needs("accelerate")
def test_accelerate_converts_and_wraps_a_model(under_run):
    under_run(2).run(with_accelerate)


def with_lightning():
    from lightning_fabric.plugins import TransformerEnginePrecision

    model, x, wanted = small_model()
    plugin = TransformerEnginePrecision(weights_dtype=torch.float32, recipe={"fp8_format": "E4M3"})
    plugin.convert_module(model)
    with plugin.forward_context():
        out = model(x)
    check_converted(model, out, wanted)


@needs("lightning_fabric")
def test_lightning_converts_and_wraps_a_model(under_run):
    under_run(2).run(with_lightning)


def check_attention(attend, shard=lambda t: t, is_causal=False):
    """`attend` takes this rank's shards of [1, s, h, d]."""
    *whole, d_out = torch.randn(4, 1, 32, 2, 32).bfloat16()
    leaves = [each.float().requires_grad_() for each in whole]
    heads_first = [each.transpose(1, 2) for each in leaves]
    out = F.scaled_dot_product_attention(*heads_first, is_causal=is_causal).transpose(1, 2)
    wanted = out, *torch.autograd.grad(out, leaves, d_out.float())

    leaves = [shard(each).contiguous().requires_grad_() for each in whole]
    with te.record_attention() as calls:
        out = attend(*leaves)
        got = out, *torch.autograd.grad(out, leaves, shard(d_out))
    assert {call.direction for call in calls} == {"forward", "backward"}
    assert all(call.backend in FUSED for call in calls)
    for ours, true in zip(got, map(shard, wanted), strict=True):
        assert (ours - true).norm() < 0.01 * true.norm()


def with_ring_flash_attn():
    # Its adapter for Transformers imports a name that version 5 has dropped.
    sys.modules["ring_flash_attn.adapters"] = adapters = types.ModuleType("adapters")
    adapters.substitute_hf_flash_attn = adapters.update_ring_flash_attn_params = None
    # TorchScript could not read the factories that Megatron's tests replace on these ranks.
    with mock.patch("torch.jit.script", lambda function: function):
        import ring_flash_attn as ring

    def zigzag(t):
        return te.distributed.shard_sequence(t, dist.group.WORLD, 1)

    def packed(*tensors):
        offsets = torch.tensor([0, 16], dtype=torch.int32)
        rows = [each[0] for each in tensors]
        return ring.zigzag_ring_flash_attn_varlen_func(*rows, offsets, 16, causal=True)[None]

    check_attention(ring.ring_flash_attn_func, lambda t: t.chunk(2, 1)[dist.get_rank()])
    check_attention(lambda *t: ring.zigzag_ring_flash_attn_func(*t, causal=True), zigzag, True)
    check_attention(packed, zigzag, True)


@needs("ring_flash_attn")
def test_ring_flash_attn_matches_one_process(under_run):
    under_run(2).run(with_ring_flash_attn)


def with_diffusers():
    from diffusers import ContextParallelConfig, ParallelConfig
    from diffusers.models.attention_dispatch import dispatch_attention_fn

    for backend in ("flash", "flash_varlen", "_flash_varlen_3"):
        check_attention(lambda *t, name=backend: dispatch_attention_fn(*t, backend=name))

    ring = ContextParallelConfig(ring_degree=2)
    mesh = dist.init_device_mesh("cpu", (2, 1), mesh_dim_names=("ring", "ulysses"))
    ring.setup(dist.get_rank(), 2, torch.device("cpu"), mesh)
    options = {"backend": "flash", "parallel_config": ParallelConfig(ring)}
    check_attention(
        lambda *t: dispatch_attention_fn(*t, **options), lambda t: t.chunk(2, 1)[dist.get_rank()]
    )


@needs("diffusers")
def test_diffusers_attends_on_our_kernels(under_run):
    under_run(2).run(with_diffusers)


def with_transformers():
    from transformers import LlamaConfig, LlamaModel

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    name = "transformer_engine_rocm"
    model = LlamaModel(LlamaConfig(**sizes, num_hidden_layers=1, attn_implementation=name))
    with te.record_attention() as calls:
        model(torch.zeros(1, 8, dtype=torch.long))
    assert [call.backend in FUSED for call in calls] == [True]


@needs("transformers")
def test_transformers_knows_our_name_without_an_import(under_run):
    under_run(2).run(with_transformers)


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('started')")
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(_aliases.PATH), str(tmp_path)])}
    assert subprocess.check_output([sys.executable, "-c", ""], env=variables) == b"started\n"
