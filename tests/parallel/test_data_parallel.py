"""Training under DDP and FSDP2, from the meta device, through torch.distributed.checkpoint."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from groups import assert_fused, grid
from layer_harness import NO_DROPOUT
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.pytorch import distributed

pytestmark = pytest.mark.xdist_group("ranks")

OPTIONS = NO_DROPOUT | {
    "num_gqa_groups": 2,
    "activation": "swiglu",
    "fuse_qkv_params": True,
    "qkv_weight_interleaved": False,
    "qk_norm_type": "RMSNorm",
    "softmax_type": "learnable",
}


class Training:
    """Two layers on a grid of ranks: rows are tensor-parallel, and columns split the batch."""

    def __init__(self, wrapper=None, tp_size=1, splits_sequences=False, seed=0):
        torch.manual_seed(seed)
        self.mesh = None if wrapper is None else grid(tp_size)
        self.splits_sequences = splits_sequences
        options = OPTIONS | {"device": "meta" if wrapper == "fsdp" else "cpu"}
        if tp_size > 1:
            options |= {"tp_group": self.mesh["inner"], "set_parallel_mode": True}
        layers = [te.TransformerLayer(32, 20, 4, **options) for _ in range(2)]
        self.model = torch.nn.Sequential(*layers)
        for layer in layers:
            if splits_sequences:
                layer.set_context_parallel_group(self.mesh["outer"])
            if wrapper == "fsdp":
                fully_shard(layer, mesh=self.mesh["outer"])
                layer.to_empty(device="cpu").reset_parameters()
        if wrapper == "fsdp":
            fully_shard(self.model, mesh=self.mesh["outer"])
        elif wrapper == "ddp":
            group = self.mesh.get_group("outer")
            self.model = DistributedDataParallel(self.model, process_group=group)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.5, momentum=0.9)

    def step(self, number):
        x = torch.randn(12, 12, 32, generator=torch.Generator().manual_seed(number))
        if self.splits_sequences:
            x = distributed.shard_sequence(x, self.mesh["outer"])
        elif self.mesh is not None:
            x = x.chunk(self.mesh.size(0), 1)[self.mesh.get_local_rank(0)]
        with te.record_attention() as calls:
            (self.model(x) - x.flip(-1)).square().mean().backward()
        assert_fused(calls, "cpu")
        self.optimizer.step()
        self.optimizer.zero_grad()
        return self

    def weights(self):
        named = {name.removeprefix("module."): p for name, p in self.model.named_parameters()}
        whole = distributed.gather_state_dict(self.model, named)
        return {n: p.full_tensor() if hasattr(p, "full_tensor") else p for n, p in whole.items()}

    def state(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def save(self, folder):
        dcp.save(self.state(), checkpoint_id=folder)

    def load(self, folder, through_views):
        state = self.state()
        views = distributed.checkpoint_views(self.model, state) if through_views else state
        dcp.load(views, checkpoint_id=folder)
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )
        return self


def train_and_resume(folder, *layout):
    expected = Training().step(0).step(1).weights()
    training = Training(*layout).step(0)
    training.save(folder)
    torch.testing.assert_close(training.step(1).weights(), expected)
    for new_layout, through_views in ((layout, False), (layout, True), ((), False)):
        resumed = Training(*new_layout, seed=1).load(folder, through_views)
        torch.testing.assert_close(resumed.step(1).weights(), expected)


@pytest.mark.parametrize(
    ("size", "wrapper", "tp_size", "splits_sequences"),
    [
        (2, "ddp", 1, False),
        (3, "fsdp", 1, False),
        (2, "fsdp", 1, True),
        (4, "ddp", 2, True),
        (4, "fsdp", 2, False),
    ],
)
def test_follows_one_device_and_resumes_on_any_layout(
    ranks, tmp_path, size, wrapper, tp_size, splits_sequences
):
    ranks(size).run(train_and_resume, tmp_path, wrapper, tp_size, splits_sequences)


def train_in_mixed_precision():
    layer = te.TransformerLayer(32, 20, 4, **OPTIONS, device="meta")
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    fully_shard(layer, mesh=grid(1)["outer"], mp_policy=policy)
    layer.to_empty(device="cpu").reset_parameters()
    optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-2)
    x, losses = torch.randn(dist.get_world_size(), 8, 2, 32)[dist.get_rank()], []
    for _ in range(8):
        loss = layer(x).float().square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.7 * losses[0], losses


def test_fsdp_in_mixed_precision(ranks):
    ranks(2).run(train_in_mixed_precision)
