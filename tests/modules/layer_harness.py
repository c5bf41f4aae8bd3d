"""Runs a TransformerLayer and the plain model on the same weights and sequences."""

import itertools

import torch
from judge import Target, assert_accurate
from plain_model import PlainLayer

import transformer_engine_rocm.pytorch as te

SIZES = {"hidden_size": 64, "ffn_hidden_size": 48, "num_attention_heads": 4}
NO_DROPOUT = {"hidden_dropout": 0.0, "attention_dropout": 0.0}


def randomized(module):
    """Moves every parameter off its initial value, where a misplaced bias or gamma would hide."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in module.parameters():
            scale = parameter.shape[1] ** -0.5 if parameter.dim() == 2 else 0.3
            parameter += scale * torch.randn(parameter.shape, generator=generator).to(parameter)
    return module


def make_layer(**arguments):
    torch.manual_seed(0)
    return randomized(te.TransformerLayer(**(SIZES | NO_DROPOUT | {"device": "cpu"} | arguments)))


def offsets(lengths, device="cpu"):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def backends_of(calls):
    return {(call.direction, call.backend) for call in calls}


def both_passes(backend):
    return {("forward", backend), ("backward", backend)}


def fused_backend(device):
    return Target.general(device).backend


def output_and_gradients(function, module, x, **arguments):
    """Runs `function`, a form of `module`, forward and backward from a fixed seed."""
    x = x.detach().requires_grad_()
    torch.manual_seed(3)
    out = function(x, **arguments)
    weights = torch.linspace(-1, 1, out.numel(), device=out.device).view(out.shape)
    return out, *torch.autograd.grad((out * weights).sum(), (x, *module.parameters()))


class Batch:
    """Sequences of the given lengths in one format; thd leaves `gap` rows after each."""

    def __init__(self, lengths, tensor_format, gap=0):
        self.lengths, self.format, self.gap = lengths, tensor_format, gap
        self.starts = offsets([length + gap for length in lengths])

    def random(self, width, dtype):
        dense = (len(self.lengths), max(self.lengths))
        shape = {"bshd": dense, "sbhd": dense[::-1], "thd": (int(self.starts[-1]) + self.gap,)}
        return torch.randn(*shape[self.format], width).to(dtype)

    def sequences(self, tensor):
        if self.format == "thd":
            rows = [tensor[start:] for start in self.starts[:-1]]
        else:
            rows = tensor.unbind(self.format.index("b"))
        return [row[:length] for row, length in zip(rows, self.lengths, strict=True)]

    def padding_mask(self, device):
        hidden = torch.arange(max(self.lengths)) >= torch.tensor(self.lengths)[:, None]
        return hidden[:, None, None].to(device)

    def packed_arguments(self, side, device):
        return {
            f"cu_seqlens_{side}": offsets(self.lengths, device),
            f"cu_seqlens_{side}_padded": self.starts.to(device) if self.gap else None,
            f"max_seqlen_{side}": max(self.lengths),
        }


class Comparison:
    """One layer and one batch, with the float64 result and plain PyTorch's in the same dtype."""

    def __init__(
        self,
        *,
        device="cpu",
        dtype=torch.float32,
        autocast=False,
        lengths=(19, 19),
        memory_lengths=(23, 23),
        gap=0,
        angles=None,
        score_bias=None,
        slopes=None,
        **arguments,
    ):
        self.device, self.dtype, self.autocast = torch.device(device), dtype, autocast
        self.layer = make_layer(params_dtype=None if autocast else dtype, **arguments).to(device)
        self.arguments = SIZES | arguments
        self.batch = Batch(lengths, self.layer.attn_input_format, gap)
        self.memory_batch = Batch(memory_lengths, self.layer.attn_input_format, gap)
        width = self.layer.hidden_size
        self.inputs = {"hidden_states": self.batch.random(width, dtype)}
        if self.layer.layer_type == "decoder":
            self.inputs["encoder_output"] = self.memory_batch.random(width, dtype)
        self.output_gradient = torch.randn(sum(lengths), width).to(dtype)
        self.angles, self.bias, self.slopes = angles, score_bias, slopes
        self.exact, self.plain = self.run_plain(torch.float64), self.run_plain(dtype)
        # Unless it is rotated or normed, a key's bias shifts a whole row of scores. Its gradient is
        # then truly zero, and all that float64 gives is its own rounding.
        for name, exact in self.exact.items():
            if name.endswith("key_bias") and exact.abs().max() < 1e-12:
                exact.zero_()

    def check(self, function=None, **overrides):
        """Holds the layer to the accuracy rule, and returns the backends that ran."""
        layer = self.layer if function is None else function
        inputs = {name: x.to(self.device).requires_grad_() for name, x in self.fresh_inputs()}
        if self.autocast:
            inputs = {name: x.float() for name, x in inputs.items()}
        with te.record_attention() as calls:
            with torch.autocast(self.device.type, self.dtype, enabled=self.autocast):
                out = layer(**inputs, **self.forward_arguments() | overrides)
            assert (out.shape, out.dtype) == (inputs["hidden_states"].shape, self.dtype)
            real_rows = torch.cat(self.batch.sequences(out))
            ours = self.results(real_rows, inputs | dict(self.layer.named_parameters()))
        assert_accurate(ours, self.exact, self.plain, self.dtype)
        return backends_of(calls)

    def fresh_inputs(self):
        return [(name, x.clone()) for name, x in self.inputs.items()]

    def forward_arguments(self):
        device, arguments = self.device, {}
        if self.batch.format == "thd":
            arguments = self.batch.packed_arguments("q", device)
            arguments |= self.memory_batch.packed_arguments("kv", device)
        elif "padding" in self.layer.self_attn_mask_type:
            masks = self.batch.padding_mask(device), self.memory_batch.padding_mask(device)
            arguments = {"attention_mask": masks[0], "enc_dec_attn_mask": masks}
        if isinstance(self.angles, tuple):
            arguments["rotary_pos_emb"] = tuple(each.to(device) for each in self.angles)
        elif self.angles is not None:
            arguments["rotary_pos_emb"] = self.angles.to(device)
        if self.bias is not None:
            arguments["core_attention_bias_type"] = "post_scale_bias"
            arguments["core_attention_bias"] = self.bias[None].to(device, self.dtype)
        if self.slopes is not None:
            arguments["core_attention_bias_type"] = "alibi"
            arguments["alibi_slopes"] = self.slopes.to(device)
        return arguments

    def run_plain(self, dtype):
        leaves = {
            name: tensor.detach().to("cpu", dtype).requires_grad_()
            for name, tensor in [*self.fresh_inputs(), *self.layer.named_parameters()]
        }
        model = PlainLayer(leaves, **self.arguments)
        streams = [self.batch.sequences(leaves["hidden_states"])]
        if "encoder_output" in leaves:
            streams.append(self.memory_batch.sequences(leaves["encoder_output"]))
        angles = self.angles if isinstance(self.angles, tuple) else (self.angles,) * 2
        extras = {"angles": angles, "bias": self.bias, "slopes": self.slopes}
        rows = [model(*sequences, **extras) for sequences in zip(*streams, strict=True)]
        return self.results(torch.cat(rows), leaves)

    def results(self, out, leaves):
        gradients = torch.autograd.grad(out, list(leaves.values()), self.output_gradient.to(out))
        named = zip(["out", *(f"d {name}" for name in leaves)], [out, *gradients], strict=True)
        return {name: tensor.detach().cpu() for name, tensor in named}
