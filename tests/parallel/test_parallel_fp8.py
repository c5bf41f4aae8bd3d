"""FP8 linear layers on several ranks."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from groups import grid
from torch.distributed.fsdp import fully_shard

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.common.recipe import DelayedScaling

pytestmark = pytest.mark.xdist_group("ranks")


def share_amaxes():
    alone = grid(1)["inner"]
    for group, is_reduced, limit in ((None, True, 4), (None, False, None), (alone, True, None)):
        recipe, own = DelayedScaling(reduce_amax=is_reduced), 1 + 3 * dist.get_rank()
        first, second = (
            te.Linear(16, 16, bias=False, init_method=torch.nn.init.eye_, device="cpu")
            for _ in range(2)
        )
        # In the middle step, one rank skips a layer.
        for size, skips in ((own, False), (own, dist.get_rank() == 0), (8, False)):
            x = torch.full((16, 16), float(size), requires_grad=True)
            with te.autocast(recipe=recipe, amax_reduction_group=group):
                out = first(x) if skips else second(first(x))
            out.backward(x.detach())
        assert (out[0, 0].item(), x.grad[0, 0].item()) == pytest.approx((limit or own,) * 2)


def test_amaxes_are_reduced_over_the_group(ranks):
    ranks(2).run(share_amaxes)


def follow_one_device(kind, folder):
    """Once the amaxes are reduced, every rank rounds as one device does."""
    rank = dist.get_rank()

    def build(kind):
        torch.manual_seed(0)
        options = {"tp_group": dist.group.WORLD, "set_parallel_mode": True}
        options = options | {"sequence_parallel": kind == "sp"} if kind in ("tp", "sp") else {}
        layer = te.LayerNormMLP(32, 64, activation="relu", bias=False, device="cpu", **options)
        return fully_shard(layer, mesh=grid(1)["outer"]) if kind == "fsdp" else layer

    def step(layer, kind):
        x, d_out = torch.randn(2, 24, 32, generator=torch.manual_seed(1))
        if kind in ("sp", "fsdp"):
            x, d_out = x.chunk(2)[rank], d_out.chunk(2)[rank]
        layer.zero_grad()
        recipe = DelayedScaling(reduce_amax=kind is not None, amax_compute_algo="most_recent")
        with te.record_fp8_products() as calls:
            with te.autocast(recipe=recipe):
                out = layer(x)
            out.backward(d_out)
        assert [call.backend for call in calls] == ["emulated"] * 6
        gradients = {name: each.grad for name, each in layer.named_parameters()}
        if kind == "fsdp":
            return {name: 2 * each.full_tensor() for name, each in gradients.items()}
        return te.distributed.gather_state_dict(layer, gradients)

    whole, split = build(None), build(kind)
    for _ in range(5):  # Each step's scales settle those of one more product.
        wanted, got = step(whole, None), step(split, kind)
    torch.testing.assert_close(got, wanted, atol=1e-4, rtol=1e-3)

    dcp.save(split.state_dict(), checkpoint_id=folder)
    resumed = build(kind)
    dcp.load(state := resumed.state_dict(), checkpoint_id=folder)
    resumed.load_state_dict(state)
    torch.testing.assert_close(step(resumed, kind), step(split, kind), atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["tp", "sp", "fsdp"])
def test_a_split_layer_follows_one_device_and_resumes(ranks, tmp_path, kind):
    ranks(2).run(follow_one_device, kind, tmp_path)
