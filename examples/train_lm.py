"""Train a small byte-level language model made of TransformerLayers.

By default it learns the Python language reference that ships with the interpreter, on the GPU if
there is one. The loss is the cross-entropy in nats per byte: 5.55 is a blind guess.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from tqdm import tqdm

import transformer_engine_rocm.pytorch as te

VOCABULARY = 256
HEAD_SIZE = 32
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
REPORTS = 10  # lines of progress in a run


class UsageError(Exception):
    """Something that the user can put right, said in one line."""


class LanguageModel(torch.nn.Module):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, args.width)
        self.rope = te.RotaryPositionEmbedding(HEAD_SIZE)
        self.layers = torch.nn.ModuleList(
            te.TransformerLayer(
                args.width,
                2 * args.width,
                args.width // HEAD_SIZE,
                hidden_dropout=args.dropout,
                attention_dropout=args.dropout,
                self_attn_mask_type="causal",
                attn_input_format="bshd",
                activation="swiglu",
                fuse_qkv_params=True,
                bias=False,
                device="cpu",  # so that a seed gives the same weights on every device
                backend=args.backend,
            )
            for _ in range(args.layers)
        )
        self.head = te.LayerNormLinear(args.width, VOCABULARY, device="cpu")
        torch.nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens)
        angles = self.rope(tokens.shape[1])
        for layer in self.layers:
            x = layer(x, rotary_pos_emb=angles)
        logits: torch.Tensor = self.head(x)
        return logits


def bounded(kind: type, low: float, high: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        value: float = kind(text)
        if not low <= value < high:
            below = "" if high == math.inf else f" and below {high}"
            raise argparse.ArgumentTypeError(f"got {text}; expected at least {low}{below}")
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
    add("--steps", count, 500, "training steps")
    add("--batch", count, 8, "sequences in a step")
    add("--context", count, 256, "bytes in a sequence")
    add("--layers", count, 2, "transformer layers")
    add("--width", count, 128, f"hidden size, a multiple of {HEAD_SIZE}")
    add("--dropout", bounded(float, 0, 1), 0.0, "dropout probability")
    add("--lr", bounded(float, 0), 4e-3, "peak learning rate")
    add("--seed", bounded(int, 0, 2**63), 0, "seed of the weights, batches and dropout")
    args = parser.parse_args(argv)
    if args.width % HEAD_SIZE:
        parser.error(f"argument --width: got {args.width}; expected a multiple of {HEAD_SIZE}")
    return args


def read_text(path: Path | None, context: int) -> torch.Tensor:
    try:
        data = "\n".join(topics.values()).encode() if path is None else path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) <= context:
        raise UsageError(
            f"{path or 'the default text'} is too short: it has {len(data)} bytes, "
            f"and --context {context} needs at least {context + 1}"
        )
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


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
        native = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    return "bf16" if native else "fp32"


class Trainer:
    def __init__(self, args: argparse.Namespace) -> None:
        self.text = read_text(args.text, args.context)
        self.device = choose_device(args.device)
        self.dtype = args.dtype or choose_dtype(self.device)
        self.batch = args.batch
        self.windows = self.text.unfold(0, args.context + 1, 1)
        self.sampler = torch.Generator().manual_seed(args.seed)
        torch.manual_seed(args.seed)
        self.model = LanguageModel(args).to(self.device)
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), lr=args.lr, betas=(0.9, 0.95), fused=True
        )
        warmup = max(1, args.steps // 20)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(
            self.optimizer, lambda step: min((step + 1) / warmup, 1.0, 2 * (1 - step / args.steps))
        )

    def backward(self) -> torch.Tensor:
        """Leaves the gradients of a fresh batch in the model, and returns its loss."""
        starts = torch.randint(len(self.windows), (self.batch,), generator=self.sampler)
        tokens = self.windows[starts].to(self.device, torch.long)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == "bf16"):
            logits = self.model(tokens[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1).float(), tokens[:, 1:].flatten())
        self.optimizer.zero_grad()
        torch.autograd.backward(loss)
        return loss.detach()

    def step(self) -> float:
        loss = self.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.schedule.step()
        return loss.item()


def one_line(error: ValueError, backend: str | None) -> str:
    """The message, with only the asked-for backend's reasons if it lists every backend's."""
    summary, *refusals = (line.strip() for line in str(error).splitlines())
    relevant = [line for line in refusals if line.startswith(backend or "")]
    return f"{summary} {' | '.join(relevant)}".strip()


def set_up(args: argparse.Namespace) -> Trainer:
    """Builds the trainer, and says what will run, from a trial pass that changes no weight."""
    try:
        trainer = Trainer(args)
        with te.record_attention() as calls:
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
    print(f"text      {args.text or 'the Python language reference'}, {len(trainer.text):,} bytes")
    print(f"model     {args.layers} x {args.width} wide, {parameters:,} parameters")
    print(f"device    {device} ({hardware}), {trainer.dtype}")
    for direction, backend, kernel in dict.fromkeys(
        (call.direction, call.backend, call.kernel) for call in calls
    ):
        print(f"{direction:<9} {backend} ({kernel})", flush=True)
    return trainer


def train(args: argparse.Namespace) -> list[float]:
    """Trains, and returns the loss of every step."""
    trainer = set_up(args)
    report_every = math.ceil(args.steps / REPORTS)
    losses: list[float] = []
    started = time.perf_counter()
    # disable=None draws the bar only on a terminal; the lines go to a log as well.
    with tqdm(range(1, args.steps + 1), unit="step", leave=False, disable=None) as bar:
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
    return losses


def main(argv: list[str] | None = None) -> int:
    try:
        train(parse_arguments(argv))
    except UsageError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
