"""Train a small byte-level language model made of TransformerLayers.

By default it learns the Python language reference that ships with the interpreter, on the GPU if
there is one. The loss is the cross-entropy in nats per byte: 5.55 is a blind guess. Afterwards the
model continues the start of the text, one byte at a time from a KV cache.

Under torchrun the processes share each batch: --context-parallel of them split every sequence, and
those groups split the sequences.
"""

import argparse
import contextlib
import io
import math
import os
import shutil
import statistics
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import IO

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import transformer_engine_rocm.pytorch as te
from transformer_engine_rocm.common.recipe import Float8CurrentScaling

VOCABULARY = 256
HEAD_SIZE = 32
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
REPORTS = 10  # lines of progress in a run
PROMPT_BYTES = 24
TEMPERATURE = 0.7


class UsageError(Exception):
    """Something that the user can put right, said in one line."""


class LanguageModel(torch.nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.sequence_shares = 1  # The input has one of this many shares of each sequence.
        self.embedding = torch.nn.Embedding(VOCABULARY, args.width)
        self.rope = te.RotaryPositionEmbedding(HEAD_SIZE)
        self.layers = torch.nn.ModuleList(
            te.TransformerLayer(
                args.width,
                2 * args.width,
                args.width // HEAD_SIZE,
                hidden_dropout=args.dropout,
                attention_dropout=args.dropout,
                layer_number=number,
                self_attn_mask_type="causal",
                attn_input_format="bshd",
                activation="swiglu",
                fuse_qkv_params=True,
                bias=False,
                device="cpu",  # so that a seed gives the same weights on every device
                backend=args.backend,
            )
            for number in range(1, args.layers + 1)
        )
        self.head = te.LayerNormLinear(args.width, VOCABULARY, device="cpu")
        torch.nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(
        self, tokens: torch.Tensor, cache: te.InferenceParams | None = None
    ) -> torch.Tensor:
        x = self.embedding(tokens)
        length = tokens.shape[1] * self.sequence_shares
        angles = self.rope(length if cache is None else cache.max_sequence_length)
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=angles, inference_params=cache)
        with te.autocast(enabled=False):  # The logits are worth their 16 bits.
            logits: torch.Tensor = self.head(x)
        return logits

    def split_sequences(self, group: dist.ProcessGroup | None, mode: str = "p2p") -> None:
        self.sequence_shares = 1 if group is None else group.size()
        for layer in self.layers.children():
            assert isinstance(layer, te.TransformerLayer)
            layer.set_context_parallel_group(group, cp_comm_type=mode)


def bounded(kind: type, low: float, high: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        value: float = kind(text)
        if not low <= value < high:
            below = "" if high == math.inf else f" and below {high}"
            raise argparse.ArgumentTypeError(
                f"got {printable(text)}; expected at least {low}{below}"
            )
        return value

    return number


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    count = bounded(int, 1)

    def add(flag: str, kind: Callable[[str], float], default: float, meaning: str) -> None:
        parser.add_argument(flag, type=kind, default=default, help=f"{meaning} (default {default})")

    parser.add_argument("--text", type=Path, metavar="FILE", help="the text to learn, as bytes")
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    parser.add_argument("--dtype", choices=DTYPES, help="default: bf16 where the device has it")
    parser.add_argument("--backend", help="ck, ck-v3, ck-v2, aotriton, flash or unfused")
    parser.add_argument("--fp8", action="store_true", help="train the layers' products in FP8")
    add("--steps", count, 500, "training steps")
    add("--batch", count, 8, "sequences in a step")
    add("--context", count, 256, "bytes in a sequence")
    add("--layers", count, 2, "transformer layers")
    add("--width", count, 128, f"hidden size, a multiple of {HEAD_SIZE}")
    add("--dropout", bounded(float, 0, 1), 0.0, "dropout probability")
    add("--lr", bounded(float, 0), 4e-3, "peak learning rate")
    add("--seed", bounded(int, 0, 2**63), 0, "seed of the weights, batches and dropout")
    add("--sample", bounded(int, 0), 200, "bytes to write after training, within --context")
    add("--context-parallel", count, 1, "torchrun's processes that split each sequence")
    parser.add_argument("--cp-comm-type", choices=("p2p", "all_gather", "a2a"), default="p2p")
    args = parser.parse_args(argv)
    if args.width % HEAD_SIZE:
        parser.error(f"argument --width: got {args.width}; expected a multiple of {HEAD_SIZE}")
    return args


def printable(text: object, most: int = 300) -> str:
    """Its start, with what a terminal would not show escaped."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text)[:most])


class Text:
    """Read a piece at a time, so it may be larger than memory."""

    def __init__(self, path: Path | None, context: int) -> None:
        self.name = printable(path or "the Python language reference")
        try:
            self.file = self.open(path)
            self.size = self.file.seek(0, os.SEEK_END)
        except OSError as error:
            raise UsageError(f"cannot read {self.name}: {error.strerror}") from None
        weakref.finalize(self, self.file.close)
        if self.size <= context:
            raise UsageError(
                f"{self.name} is too short: it has {self.size} bytes, "
                f"and --context {context} needs at least {context + 1}"
            )

    @staticmethod
    def open(path: Path | None) -> IO[bytes]:
        if path is None:
            return io.BytesIO("\n".join(topics.values()).encode())
        file = path.open("rb")
        if file.seekable():
            return file
        with file:  # a pipe
            copy = tempfile.TemporaryFile()  # noqa: SIM115
            shutil.copyfileobj(file, copy)
        return copy

    def read(self, start: int, count: int) -> bytes:
        self.file.seek(start)
        if len(piece := self.file.read(count)) < count:
            raise UsageError(f"{self.name} has become shorter during the run")
        return piece


def choose_device(name: str | None) -> torch.device:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    present = ["cpu", *["cuda"][:gpus], *(f"cuda:{index}" for index in range(gpus))]
    if name is not None and name not in present:
        raise UsageError(f"--device {name} is not here; this machine has {', '.join(present)}")
    return torch.device(name or ("cuda" if gpus else "cpu"))


def choose_dtype(device: torch.device) -> str:
    """bf16 where the hardware multiplies it; emulated, it is slower than fp32."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()  # PyTorch 2.9 has no public name for it.
    return "bf16" if native else "fp32"


@contextlib.contextmanager
def joined_processes(args: argparse.Namespace) -> Iterator[None]:
    """Joins torchrun's other processes, if there are any. Only the first one then prints."""
    processes, shares = int(os.environ.get("WORLD_SIZE", 1)), args.context_parallel
    if processes % shares:
        raise UsageError(
            f"--context-parallel {shares} needs a multiple of {shares} processes, not {processes}; "
            f"start it with torchrun --nproc-per-node {shares}"
        )
    if shares > 1 and args.context % (2 * shares):
        raise UsageError(f"--context {args.context} is not a multiple of 2 x --context-parallel")
    if args.batch % (replicas := processes // shares):
        raise UsageError(f"--batch {args.batch} does not divide between {replicas} replicas")
    if processes == 1:
        yield
        return
    device, has_own_gpu = choose_device(args.device), False
    if device.type == "cuda":
        gpus = torch.cuda.device_count()
        has_own_gpu = device.index is None and int(os.environ["LOCAL_WORLD_SIZE"]) <= gpus
        index = int(os.environ["LOCAL_RANK"]) % gpus if device.index is None else device.index
        torch.cuda.set_device(index)
    dist.init_process_group("nccl" if has_own_gpu else "gloo")
    with contextlib.redirect_stdout(sys.stdout if is_first_process() else io.StringIO()):
        yield
    dist.destroy_process_group()


def is_first_process() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


class Trainer:
    def __init__(self, args: argparse.Namespace) -> None:
        self.text = Text(args.text, args.context)
        self.device = choose_device(args.device)
        self.dtype = args.dtype or choose_dtype(self.device)
        self.batch = args.batch
        self.fp8 = args.fp8
        self.context = args.context
        self.sampler = torch.Generator().manual_seed(args.seed)
        torch.manual_seed(args.seed)
        self.model = LanguageModel(args).to(self.device)
        self.replicated: torch.nn.Module = self.model
        if dist.is_initialized():
            shape = (dist.get_world_size() // args.context_parallel, args.context_parallel)
            mesh = init_device_mesh("cuda" if dist.get_backend() == "nccl" else "cpu", shape)
            self.replicas, self.cp_group = mesh.get_all_groups()
            self.model.split_sequences(self.cp_group, args.cp_comm_type)
            # Averaging over every process covers both the sequences' shares and the replicas.
            self.replicated = DistributedDataParallel(self.model)
            torch.manual_seed(args.seed + 1 + self.replicas.rank())  # for dropout
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), lr=args.lr, betas=(0.9, 0.95), fused=True
        )
        warmup = max(1, args.steps // 20)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) / warmup, 1.0, 2 * (1 - step / args.steps))
        )

    def backward(self) -> torch.Tensor:
        """Leaves the gradients of a fresh batch in the model, and returns its loss."""
        starts = torch.randint(self.text.size - self.context, (self.batch,), generator=self.sampler)
        windows = bytearray().join(self.text.read(at, self.context + 1) for at in starts.tolist())
        tokens = torch.frombuffer(windows, dtype=torch.uint8).view(self.batch, -1)
        tokens = tokens.to(self.device, torch.long)
        inputs, targets = self.own_share(tokens[:, :-1]), self.own_share(tokens[:, 1:])
        with (
            torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == "bf16"),
            te.autocast(self.fp8, recipe=Float8CurrentScaling(fp8_dpa=True)),
        ):
            logits = self.replicated(inputs)
        loss = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
        self.optimizer.zero_grad()
        torch.autograd.backward(loss)
        loss = loss.detach()
        if dist.is_initialized():
            dist.all_reduce(loss.div_(dist.get_world_size()))
        return loss

    def own_share(self, tokens: torch.Tensor) -> torch.Tensor:
        if not dist.is_initialized():
            return tokens
        sequences = tokens.chunk(self.replicas.size())[self.replicas.rank()]
        return te.distributed.shard_sequence(sequences, self.cp_group, dim=1)

    def step(self) -> float:
        loss = self.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.schedule.step()
        return loss.item()

    @torch.no_grad()
    def continue_text(self, prompt: bytes, count: int) -> bytes:
        self.model.eval().split_sequences(None)
        heads = self.model.embedding.embedding_dim // HEAD_SIZE
        cache = te.InferenceParams(
            1, len(prompt) + count, heads, HEAD_SIZE, DTYPES[self.dtype], device=self.device
        )
        tokens, written = torch.tensor([list(prompt)], device=self.device), []
        for _ in range(count):
            cache.pre_step({0: tokens.shape[1]})
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == "bf16"):
                logits = self.model(tokens, cache)[:, -1].float()
            tokens = torch.multinomial((logits / TEMPERATURE).softmax(-1), 1)
            written.append(int(tokens))
        return bytes(written)


def one_line(error: ValueError, backend: str | None) -> str:
    """The message, with only the asked-for backend's reasons if it lists every backend's."""
    summary, *refusals = (line.strip() for line in str(error).splitlines())
    relevant = [line for line in refusals if line.startswith(backend or "")]
    return f"{summary} {' | '.join(relevant)}".strip()


def set_up(args: argparse.Namespace) -> Trainer:
    """Builds the trainer, and says what will run, from a trial pass that changes no weight."""
    try:
        trainer = Trainer(args)
        with te.record_attention() as calls, te.record_fp8_products() as products:
            trainer.backward()
    except ValueError as error:  # an unknown backend, one that cannot run, or an unreadable flag
        raise UsageError(one_line(error, args.backend)) from None
    device = trainer.device
    hardware = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"threads: {torch.get_num_threads()}"
    )
    parameters = sum(parameter.numel() for parameter in trainer.model.parameters())
    print(f"text      {trainer.text.name}, {trainer.text.size:,} bytes")
    print(f"model     {args.layers} x {args.width} wide, {parameters:,} parameters")
    print(f"device    {device} ({hardware}), {trainer.dtype}")
    if dist.is_initialized():
        shares = f"{args.context_parallel} to a sequence ({args.cp_comm_type})"
        print(f"processes {dist.get_world_size()} on {dist.get_backend()}, {shares}")
    if products:
        print(f"fp8       {', '.join(dict.fromkeys(call.backend for call in products))}")
    for direction, backend, kernel in dict.fromkeys(
        (call.direction, call.backend, call.kernel) for call in calls
    ):
        print(f"{direction:<9} {backend} ({kernel})", flush=True)
    return trainer


def show_sample(trainer: Trainer, args: argparse.Namespace) -> None:
    prompt = trainer.text.read(0, min(PROMPT_BYTES, math.ceil(args.context / 2)))
    try:
        written = trainer.continue_text(prompt, min(args.sample, args.context - len(prompt)))
    except ValueError as error:  # a --backend that trains, but takes no KV cache
        print(f"no sample: {one_line(error, args.backend)}")
        return
    print(f"prompt    {prompt.decode(errors='replace')!a}")
    print(f"sample    {written.decode(errors='replace')!a}")


def train(args: argparse.Namespace) -> list[float]:
    """Trains, and returns the loss of every step."""
    trainer = set_up(args)
    report_every = math.ceil(args.steps / REPORTS)
    losses: list[float] = []
    started = time.perf_counter()
    # disable=None draws the bar only on a terminal; the lines go to a log as well.
    disable = None if is_first_process() else True
    with tqdm(range(1, args.steps + 1), unit="step", leave=False, disable=disable) as bar:
        for step in bar:
            losses.append(trainer.step())
            if not math.isfinite(losses[-1]):
                raise UsageError(f"the loss is {losses[-1]} at step {step}; try a lower --lr")
            speed = step * args.batch * args.context / (time.perf_counter() - started)
            status = f"loss {statistics.fmean(losses[-report_every:]):.3f}  {speed:,.0f} tokens/s"
            bar.set_postfix_str(status, refresh=False)
            if step % report_every == 0 or step == args.steps:
                bar.write(f"step {step:>{len(str(args.steps))}}/{args.steps}  {status}")
                sys.stdout.flush()
    final = statistics.fmean(losses[-report_every:])
    print(f"loss {losses[0]:.3f} -> {final:.3f} in {time.perf_counter() - started:.1f} s")
    if args.sample and is_first_process():
        show_sample(trainer, args)
    return losses


def main(argv: list[str] | None = None) -> int:
    try:
        args = parse_arguments(argv)
        with joined_processes(args):
            train(args)
    except UsageError as error:
        print(f"error: {printable(error, 3000)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
