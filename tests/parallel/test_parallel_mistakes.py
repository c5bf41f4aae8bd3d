"""A mistake raises on every rank before any activation moves, and leaves the group usable."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from groups import context_group, grid
from layer_harness import offsets

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.pytorch import distributed
from transformer_engine_rocm.pytorch.distributed import _collectives

pytestmark = pytest.mark.xdist_group("ranks")


def attend(mode="p2p", rows=4, keys=None, heads=3, dtype=torch.float32, **arguments):
    options = {
        name: arguments.pop(name) for name in ("backend", "softmax_type") if name in arguments
    }
    module = te.DotProductAttention(
        heads, 8, cp_group=context_group(mode), cp_comm_type=mode, **options
    )
    batch = () if arguments.get("qkv_format") == "thd" else (2,)
    q, kv = (torch.randn(n, *batch, heads, 8).to(dtype) for n in (rows, keys or rows))
    return module(q, kv, kv, **arguments)


def packed(lengths):
    return {"qkv_format": "thd", "attn_mask_type": "padding", "cu_seqlens_q": offsets(lengths)}


def on_rank_one(value, otherwise):
    return value if dist.get_rank() == 1 else otherwise


def layer(**arguments):
    sizes = {"hidden_size": 12, "ffn_hidden_size": 12, "num_attention_heads": 6, "device": "cpu"}
    parallel = {"tp_group": dist.group.WORLD, "set_parallel_mode": True}
    return te.TransformerLayer(**sizes | parallel | arguments)


def rotate_past_the_angles():
    module = te.MultiheadAttention(8, 1, qkv_format="thd", attn_mask_type="padding", device="cpu")
    module.set_context_parallel_group(dist.group.WORLD)
    module(torch.randn(4, 8), rotary_pos_emb=torch.zeros(11, 1, 1, 8), cu_seqlens_q=offsets([12]))


def without_fused_kernels():
    with mock.patch.dict(os.environ, NVTE_FUSED_ATTN=on_rank_one("0", "1")):
        attend()


def block_mask_of_all_ranks():
    from torch.nn.attention.flex_attention import BlockMask

    return BlockMask.from_kv_blocks(torch.ones(1).int(), torch.zeros(1, 1).int(), BLOCK_SIZE=12)


def world():
    return dist.group.WORLD


MASK, BIAS = torch.zeros(2, 1, 1, 4, dtype=torch.bool), torch.zeros(1, 1, 4, 12)
# For three ranks, by the words that the error must have.
MISTAKES = {
    "has 15 rows in all; expected a multiple of 6": lambda: attend(rows=5),
    "has 9 rows in all": lambda: attend("all_gather", rows=on_rank_one(3, 4)),
    r"Rank 0 has q, k and v of \[4, .*rank 1 has .*\[6, ": lambda: attend(rows=on_rank_one(6, 4)),
    "dtype=torch.float32.*dtype=torch.float16": lambda: attend(
        "a2a+p2p", dtype=on_rank_one(torch.float16, torch.float32)
    ),
    "softmax_type=vanilla.*softmax_type=off-by-one": lambda: attend(
        "all_gather", softmax_type=on_rank_one("off-by-one", "vanilla")
    ),
    "dtype torch.int32": lambda: attend(dtype=on_rank_one(torch.int32, torch.float32)),
    "cp_comm_type=p2p.*cp_comm_type=a2a": lambda: attend(on_rank_one("a2a", "p2p")),
    "have 4 and 4 heads; expected multiples of the 3 ranks": lambda: attend("a2a", heads=4),
    "starts or ends at row 4": lambda: attend(**packed([4, 8])),
    "within 12 rows": lambda: attend(**packed([6, 12])),
    "hash of the lengths": lambda: attend(**packed(on_rank_one([12, 0], [6, 6]))),
    "does not take a padding mask": lambda: attend(attention_mask=MASK, attn_mask_type="padding"),
    "does not take a BlockMask": lambda: attend(attention_mask=block_mask_of_all_ranks()),
    "core_attention_bias is not supported with 'a2a'": lambda: attend(
        "a2a", core_attention_bias_type="post_scale_bias", core_attention_bias=BIAS
    ),
    "ALiBi is not supported with 'p2p'": lambda: attend(core_attention_bias_type="alibi"),
    "different lengths": lambda: attend(keys=8),
    "inference_params": lambda: attend(inference_params=object()),
    "needs a fused backend": lambda: attend("a2a", backend="unfused"),
    "NVTE_FUSED_ATTN": without_fused_kernels,
    "rotary_pos_emb has 11 positions": rotate_past_the_angles,
    "cp_comm_type is 'ring'": lambda: attend("ring"),
    "expected two, or a 2-D DeviceMesh": lambda: layer().set_context_parallel_group(
        world(), cp_comm_type="a2a+p2p"
    ),
    "share only this rank": lambda: distributed.shard_sequence(torch.ones(18), [world()] * 2),
    "tensor has 8 rows": lambda: distributed.shard_sequence(torch.ones(8), world()),
    r"shape \[2\], and rank 1": lambda: distributed.gather_sequence(
        torch.ones(on_rank_one(4, 2)), world()
    ),
    "num_attention_heads is 4": lambda: layer(num_attention_heads=4),
    "num_gqa_groups is 2": lambda: layer(num_gqa_groups=2),
    "ffn_hidden_size is 10": lambda: layer(ffn_hidden_size=10),
    "set_parallel_mode is False": lambda: layer(set_parallel_mode=False),
    "DeviceMesh of 2 dimensions": lambda: layer(tp_group=grid(1)),
    "tp_group has 3 ranks; expected 1": lambda: layer(tp_group=None).set_tensor_parallel_group(
        world()
    ),
    r"sequence-parallel input of \[4, 1, 12\]": lambda: layer(sequence_parallel=True)(
        torch.ones(on_rank_one(3, 4), 1, 12)
    ),
    "the sequence length is 4": lambda: te.Linear(
        3, 3, True, tp_group=world(), parallel_mode="row", device="cpu"
    )(torch.ones(4, 1)),
    "as on one device": lambda: distributed.shard_state_dict(layer(), layer().state_dict()),
    "state has the key 0": lambda: distributed.checkpoint_views(layer(), {"state": {0: {}}}),
    "none of the model's split": lambda: distributed.checkpoint_views(layer(), {"a": BIAS}),
}


@contextlib.contextmanager
def no_transfers():
    with mock.patch.object(
        _collectives, "_for_transport", side_effect=AssertionError("a transfer")
    ):
        yield


def make_mistake(words):
    with no_transfers(), pytest.raises((ValueError, NotImplementedError, TypeError), match=words):
        MISTAKES[words]()
    assert attend().isfinite().all()


@pytest.mark.parametrize("words", MISTAKES)
def test_every_rank_raises(ranks, words):
    ranks(3).run(make_mistake, words)
