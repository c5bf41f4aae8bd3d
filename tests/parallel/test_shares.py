"""Tensor-parallel weights: how they start, whatever the seeds, and how they are stored."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from groups import grid
from torch.distributed.fsdp import fully_shard

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.pytorch import distributed

pytestmark = pytest.mark.xdist_group("ranks")

OPTIONS = {
    "activation": "swiglu",
    "softmax_type": "learnable",
    "fuse_qkv_params": True,
    "qkv_weight_interleaved": False,
}


def make(seed=0, device="cpu", **parallel):
    torch.manual_seed(seed)
    return te.TransformerLayer(
        16, 8, 4, 2, **OPTIONS, set_parallel_mode=True, device=device, **parallel
    )


def far_apart():
    """Of four ranks, 0 with 2 and 1 with 3: no rank can tell its place from its number."""
    return grid(2).get_group("outer")


def assert_is_share_of(layer, whole):
    gathered = distributed.gather_state_dict(layer, layer.state_dict())
    gathered = {k: v.full_tensor() if hasattr(v, "full_tensor") else v for k, v in gathered.items()}
    torch.testing.assert_close(gathered, dict(whole.state_dict()), atol=0, rtol=0)


def set_the_group_late(way, device):
    whole = make(device=device)
    layer = make(device="meta" if "meta" in way else device, tp_size=2)
    if "fsdp" in way:
        fully_shard(layer, mesh=grid(2)["inner"])
    if "meta" in way:
        layer.to_empty(device=device).reset_parameters()
    if way == "cast":
        layer.bfloat16(), whole.bfloat16()
    torch.rand(3, device=device)
    before = torch.get_rng_state()
    layer.set_tensor_parallel_group(far_apart())
    assert torch.equal(torch.get_rng_state(), before)
    assert_is_share_of(layer, whole)


@pytest.mark.parametrize("way", ["plain", "cast", "meta"])
def test_a_late_group_gives_the_one_device_weights(ranks, way, device):
    ranks(4).run(set_the_group_late, way, device)


@pytest.mark.parametrize("way", ["fsdp", "fsdp on meta"])
def test_a_group_may_follow_fsdp(ranks, way):
    ranks(4).run(set_the_group_late, way, "cpu")


def load_before_the_group():
    whole, group = make(1), far_apart()
    state = distributed.shard_state_dict(make(tp_group=group), whole.state_dict())
    loaded, copied, misplaced = (make(tp_size=2) for _ in range(3))
    loaded.load_state_dict(state)
    for name, parameter in copied.named_parameters():
        parameter.data.copy_(state[name])
    for layer in (loaded, copied):
        layer.set_tensor_parallel_group(group)
        assert_is_share_of(layer, whole)
    misplaced.load_state_dict(from_the_other_rank(state, group))
    with pytest.raises(ValueError, match="whose share of the weights the module has loaded"):
        misplaced.set_tensor_parallel_group(group)


def test_weights_that_were_set_before_the_group_stay(ranks):
    ranks(4).run(load_before_the_group)


def draw_weights(own_seeds, tracked, late, device):
    group, tracker = far_apart(), te.CudaRNGStatesTracker()
    seed = group.rank() if own_seeds else 0
    torch.manual_seed(seed)
    tracker.add("model-parallel-rng", 7 + seed)
    options = {"tp_size": 2} if late else {"tp_group": group}
    options |= {"get_rng_state_tracker": (lambda: tracker) if tracked else None, "device": device}
    layers = [te.Linear(4, 4, parallel_mode=mode, **options) for mode in (None, "column", "row")]
    for layer in layers:
        layer.set_tensor_parallel_group(group)
    return [layer.weight.tolist() for layer in layers]


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("own_seeds", [False, True])
def test_whole_weights_agree_and_shares_differ(ranks, own_seeds, tracked, late, device):
    first, replica, second, _ = ranks(4).run(draw_weights, own_seeds, tracked, late, device)
    assert [a == b for a, b in zip(first, second, strict=True)] == [True, False, False]
    assert replica == first


def from_the_other_rank(state, group):
    file, files = io.BytesIO(), [None, None]
    torch.save(state, file)
    dist.all_gather_object(files, file.getvalue(), group)
    return torch.load(io.BytesIO(files[1 - group.rank()]), weights_only=True)


def save_a_file_for_each_rank():
    group = dist.group.WORLD
    saved, loaded = make(tp_group=group), make(1, tp_group=group)
    others = from_the_other_rank(saved.state_dict(), group)
    assert {type(each) for each in others.values()} == {torch.Tensor}
    with pytest.raises(RuntimeError, match=f"share of tensor-parallel rank {1 - group.rank()}"):
        loaded.load_state_dict(others)
    loaded.load_state_dict(from_the_other_rank(others, group))
    assert_is_share_of(loaded, make())

    whole = from_the_other_rank(distributed.gather_state_dict(saved, saved.state_dict()), group)
    loaded = make(1, "meta", tp_group=group)
    loaded.load_state_dict(distributed.shard_state_dict(loaded, whole), assign=True)
    assert {type(each) for each in loaded.parameters()} == {torch.nn.Parameter}
    assert loaded.layernorm_mlp.fc2_weight.partition_dim == 1
    assert_is_share_of(loaded, make())


def test_a_rank_loads_its_own_file_and_no_other(ranks):
    ranks(2).run(save_a_file_for_each_rank)


COPIES = {
    "itself": lambda state: state,
    "deep copy": copy.deepcopy,
    "sent to a process": lambda state: pickle.loads(pickle.dumps(state)),
    "averaged": lambda state: {k: (v.cpu().double() + v.cpu()) / 2 for k, v in state.items()},
}
SAVES = {
    "async": lambda state, folder: dcp.async_save(state, checkpoint_id=folder).result(),
    "async, with a writer": lambda state, folder: dcp.async_save(
        state, storage_writer=dcp.FileSystemWriter(folder)
    ).result(),
}


def save_and_load(folder, way, with_fsdp):
    def split(seed):
        layer = make(seed, tp_group=far_apart())
        return fully_shard(layer, mesh=grid(2)["inner"]) if with_fsdp else layer

    if way in SAVES:
        SAVES[way](split(0).state_dict(), folder)
    else:
        dcp.save(COPIES[way](split(0).state_dict()), checkpoint_id=folder)
    for loaded in (split(1), make(1)):
        state = loaded.state_dict()
        dcp.load(state, checkpoint_id=folder)
        loaded.load_state_dict(state)
        assert_is_share_of(loaded, make())


@pytest.mark.parametrize("with_fsdp", [False, True])
@pytest.mark.parametrize("way", [*COPIES, *SAVES])
def test_a_distributed_checkpoint_keeps_every_share(ranks, tmp_path, way, with_fsdp):
    ranks(4).run(save_and_load, tmp_path, way, with_fsdp)


def load_incomplete_checkpoints(folder):
    layer, rank = make(tp_group=dist.group.WORLD), dist.get_rank()
    dcp.save(dict(layer.named_parameters()), checkpoint_id=folder / "unplaced")
    dcp.save(layer.state_dict(), checkpoint_id=folder / str(rank), no_dist=True)
    dist.barrier()
    for name, words in (("unplaced", "all 2 ranks' shares"), (1 - rank, "without the share of")):
        state = distributed.checkpoint_views(layer, dict(layer.named_parameters()))
        with pytest.raises(dcp.CheckpointException, match=words):
            dcp.load(state, checkpoint_id=folder / str(name))
    with pytest.raises(dcp.CheckpointException, match="expects set_tensor_parallel_group"):
        dcp.save(make(tp_size=2).state_dict(), checkpoint_id=folder / "early")


def test_a_checkpoint_that_lacks_a_share_is_refused(ranks, tmp_path):
    ranks(2).run(load_incomplete_checkpoints, tmp_path)


def test_labels_outlive_their_parameters():
    split = te.Linear(4, 4, tp_size=2, parallel_mode="row", device="meta")
    norm = te.LayerNorm(4, sequence_parallel=True, device="meta")
    model = torch.nn.Sequential(split, norm).to_empty(device="cpu")
    for each in (model, copy.deepcopy(model)):
        assert (each[0].weight.partition_dim, each[1].bias.sequence_parallel) == (1, True)
