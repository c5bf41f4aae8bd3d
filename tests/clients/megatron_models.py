"""Tiny Megatron-core models on a rank. Megatron is imported late, once the names are ours."""

import contextlib
import functools
import logging
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F

BATCH, LENGTH, VOCABULARY = 2, 32, 64
LLAMA = {
    "num_query_groups": 2,
    "normalization": "RMSNorm",
    "gated_linear_unit": True,
    "activation_func": F.silu,
    "add_bias_linear": False,
}
MLA = LLAMA | {
    "num_query_groups": 4,
    "multi_latent_attention": True,
    "qk_layernorm": True,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_head_dim": 16,
    "qk_pos_emb_head_dim": 8,
    "v_head_dim": 16,
    "rope_type": "rope",
    "apply_rope_fusion": False,  # MLA's is Megatron's own Triton kernel.
}
MOE = LLAMA | {
    "num_moe_experts": 4,
    "moe_ffn_hidden_size": 48,
    "moe_shared_expert_intermediate_size": 32,
    "moe_grouped_gemm": True,
    "moe_token_dispatcher_type": "alltoall",
    "moe_router_load_balancing_type": "none",
}
_LOCAL = {
    "gradient_accumulation_fusion": False,
    "apply_rope_fusion": False,
    "moe_grouped_gemm": False,
    "window_size": None,  # The local spec gets it as a mask.
}


def _on_the_host(factory):
    def make(*args, device=None, pin_memory=False, **kwargs):
        return factory(*args, device="cpu" if str(device).startswith("cuda") else device, **kwargs)

    return make


@functools.cache
def _do_without_a_gpu():
    """Megatron takes a GPU for granted. None of this touches a name of Transformer Engine's."""
    from megatron.core.tensor_parallel import random

    cuda, type_of = torch.cuda, torch.Tensor.type
    cuda.is_available = cuda.is_current_stream_capturing = lambda: False
    cuda.current_device = lambda: "cpu"
    cuda.current_stream, cuda.stream = torch.cpu.current_stream, torch.cpu.stream
    cuda.Stream, cuda.synchronize = torch.cpu.Stream, torch.cpu.synchronize
    torch.cpu.Stream.record_event = torch.cpu.Stream.synchronize = lambda self: self
    cuda.manual_seed = torch.default_generator.manual_seed
    cuda.get_rng_state = cuda.random.get_rng_state = lambda device=None: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
    torch.Tensor.cuda = lambda self, *args, **kwargs: self
    torch.Tensor.record_stream = lambda self, stream: None
    torch.Tensor.type = lambda self, *args: (
        type_of(self, *args) if args else type_of(self).replace("torch.", "torch.cuda.")
    )
    for name in ("empty", "tensor", "zeros"):
        setattr(torch, name, _on_the_host(getattr(torch, name)))
    exchange = dist.all_to_all_single  # Megatron turns only a GPU's counts into lists.
    dist.all_to_all_single = lambda *tensors, **options: exchange(
        *tensors, **{k: v.tolist() if torch.is_tensor(v) else v for k, v in options.items()}
    )


def _do_without_nccl():
    """Gloo reduces a GPU's tensors only one at a time."""
    from megatron.core.distributed import param_and_grad_buffer

    param_and_grad_buffer._coalescing_manager = lambda *_, **__: contextlib.nullcontext()


@functools.cache
def _group_of(ranks):
    """Megatron makes dozens for each split, and each of gloo's keeps a thread polling."""
    return dist.new_group(ranks)


def split(device, **sizes):
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed

    logging.disable(logging.WARNING)
    if device == "cpu":
        _do_without_a_gpu()
    else:
        _do_without_nccl()
    parallel_state.destroy_model_parallel()
    parallel_state.create_group = lambda ranks, **_: _group_of(tuple(ranks))
    parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
    model_parallel_cuda_manual_seed(1, force_reset_rng=True)


class _PlainAttention(torch.nn.Module):
    """For MLA, whose two head sizes the local spec's attention does not take."""

    def __init__(self, softmax_scale, **_):
        super().__init__()
        self.scale = softmax_scale

    def forward(self, q, k, v, mask, **_):
        scores = torch.einsum("qbhd,kbhd->bhqk", q, k) * self.scale
        weights = scores.masked_fill(mask, -torch.inf).softmax(-1)
        return torch.einsum("bhqk,kbhd->qbhd", weights, v).flatten(2)


def build(spec_name, device, dtype=torch.float32, **options):
    """A GPT of the "local" or the "te" spec, with the fusions that the command line turns on."""
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig

    options = {
        "num_layers": 2,
        "hidden_size": 64,
        "ffn_hidden_size": 96,
        "num_attention_heads": 4,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "params_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "init_method_std": 0.1,  # Large enough for attention to be far from uniform.
        "gradient_accumulation_fusion": True,
        "apply_rope_fusion": True,
        "bias_dropout_fusion": True,
    } | options
    is_mla = options.get("multi_latent_attention", False)
    config = (MLATransformerConfig if is_mla else TransformerConfig)(
        **options | (_LOCAL if spec_name == "local" else {})
    )
    shared = {
        "num_experts": config.num_moe_experts,
        "moe_grouped_gemm": config.moe_grouped_gemm,
        "qk_layernorm": config.qk_layernorm,
        "multi_latent_attention": is_mla,
    }
    if spec_name == "te":
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**shared)
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(
            normalization=config.normalization, **shared
        )
        if is_mla:
            spec.submodules.self_attention.submodules.core_attention = _PlainAttention
    for family in ("FLASH", "FUSED", "UNFUSED"):  # Each model sets them, and wants them unset.
        os.environ.pop(f"NVTE_{family}_ATTN", None)
    model = GPTModel(config, spec, VOCABULARY, LENGTH, position_embedding_type="rope").to(device)
    for parameter in model.parameters():  # `model.to(dtype)` would round the buffers too.
        parameter.data = parameter.data.to(dtype)
    return model


def with_main_grads(model, **options):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig

    config = DistributedDataParallelConfig(grad_reduce_in_fp32=True, **options)
    return DistributedDataParallel(model.config, config, model)


def batch(seed, device, offsets=None, window=None):
    """With `offsets`, one row of packed documents. Its mask is as Megatron's loader makes it."""
    rows, generator = (BATCH if offsets is None else 1), torch.Generator().manual_seed(seed)
    tokens = torch.randint(VOCABULARY, (rows, LENGTH + 1), generator=generator)
    position = torch.arange(LENGTH)
    distance = position[:, None] - position
    hidden = (distance < 0) | (distance > (LENGTH if window is None else window[0]))
    if offsets is not None:
        document = torch.bucketize(position, torch.tensor(offsets), right=True)
        hidden |= document[:, None] != document
    inputs = {
        "input_ids": tokens[:, :-1],
        "labels": tokens[:, 1:],
        "position_ids": position.repeat(rows, 1),
        "attention_mask": hidden.repeat(rows, 1, 1, 1),
    }
    return {name: tensor.contiguous().to(device) for name, tensor in inputs.items()}


def own_tokens(inputs, offsets=None):
    """This context-parallel rank's part of a batch."""
    from megatron.core import parallel_state, utils
    from megatron.core.packed_seq_params import PackedSeqParams

    from transformer_engine_rocm.pytorch.distributed import shard_sequence

    if offsets is None:
        return utils.get_batch_on_this_cp_rank(dict(inputs))
    starts = torch.tensor(offsets, dtype=torch.int32, device=inputs["labels"].device)
    group = parallel_state.get_context_parallel_group()
    own = {
        name: shard_sequence(inputs[name], group, 1, cu_seqlens_padded=starts)
        for name in ("input_ids", "labels", "position_ids")
    }
    packing = PackedSeqParams("thd", starts, starts, starts, starts, LENGTH, LENGTH)
    return own | {"attention_mask": None, "packed_seq_params": packing}


def backward(model, microbatches):
    """Leaves the mean loss's gradients in `main_grad`, as a training step does. Returns it."""
    from megatron.core.distributed import finalize_model_grads

    model.zero_grad_buffer()
    total = 0
    for inputs in microbatches:
        is_last = inputs is microbatches[-1]
        with torch.enable_grad() if is_last else model.no_sync():
            loss = model(**inputs).float().mean() / len(microbatches)
            loss.backward()
        total += loss.detach().cpu()
    finalize_model_grads([model])
    dist.all_reduce(total)
    return total / dist.get_world_size()
