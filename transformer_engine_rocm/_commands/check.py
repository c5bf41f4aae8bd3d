"""Holds every backend on a device to the accuracy rule, and prints a table for a bug report."""

import argparse
import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .. import pytorch as te
from .._attention import AttentionCall
from . import flags, options
from .machine import device_name, versions
from .trial import Call, Results, Trial

_NO_BACKEND = "No attention backend can run this call"
_EVERY_CALL = "every call"
_TRIALS = (
    Trial("causal, 640 tokens, GQA", queries=(640,), heads=8, kv_heads=2),
    Trial("no mask, sharp, cross", causal=False, keys=(301, 301), sharpness=4.0),
    Trial("rows that see nothing", keys=(77, 77)),
    Trial("packed, causal", queries=(70, 261, 1, 33), kv_heads=2),
    Trial("sliding window", window=40, queries=(208, 208)),
    Trial("fp16, head size 64", torch.float16, head_dim=64, causal=False),
    Trial("fp32, head size 40", torch.float32, head_dim=40),
    Trial("head size 192", head_dim=192, queries=(131,)),
    Trial("bias and its gradient", head_dim=64, bias="post_scale_bias"),
    Trial("ALiBi", head_dim=64, bias="alibi"),
    # Every kernel applies this rate exactly.
    Trial("dropout", dropout=0.25),
    Trial("deterministic", deterministic=True),
)


class _Outcome(NamedTuple):
    verdict: str  # "ok", "FAILED" or "refused"
    error: str
    detail: str  # The kernels, or the reason.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_device(parser)
    parser.add_argument("--backend", choices=options.BACKENDS, action="append", help="default: all")


def _describe_machine(device: torch.device) -> list[str]:
    return [
        versions(),
        f"device: {device} ({device_name(device)})",
        f"flags: {' '.join(flags.in_force()) or 'none'}",
        *flags.remarks(),
    ]


def _share_of_bound(actual: Results, true: Results, plain: Results, eps: float) -> dict[str, float]:
    """Each result's largest error, over what the rule allows. NaN counts as infinitely wrong."""
    shares = {}
    for name, expected in true.items():
        error = (actual[name] - expected).abs().nan_to_num(torch.inf).max()
        plain_error = (plain[name] - expected).abs().nan_to_num(0, 0).max()
        # Only a tensor that is truly zero has an absolute floor.
        floor = max(2 * eps, 2e-5) * (float(expected.abs().max()) or 1)
        shares[name] = float(error / ((2 if name == "out" else 3) * plain_error + floor))
    return shares


class _Judge:
    def __init__(self, trial: Trial, device: torch.device) -> None:
        self._call, self._device = Call(trial), device
        self._references: tuple[Results, Results] | None = None

    def _attempt(self, backend: str | None) -> tuple[Results, list[AttentionCall]]:
        call = self._call
        leaves = call.leaves(self._device, call.trial.dtype)
        with te.record_attention() as passes, options.determinism(call.trial.deterministic):
            out = te.attention(**call.arguments(leaves), backend=backend)
            return call.differentiate(out, leaves), passes

    def _run(self, backend: str) -> tuple[Results, list[AttentionCall]]:
        """AITER has more backward kernels than forward ones, so ck-v3 may run only one pass."""
        try:
            return self._attempt(backend)
        except ValueError:
            if backend == "ck-v3":
                with contextlib.suppress(ValueError):
                    results, passes = self._attempt(None)
                    if any(each.backend == backend for each in passes):
                        return results, passes
            raise

    def _expected(self, forward: AttentionCall) -> tuple[Results, Results]:
        call, keep = self._call, None
        if forward.rng_state is not None:
            keep = te.dropout_mask(
                forward.rng_state,
                call.pairs_shape,
                call.trial.dropout,
                backend=forward.backend,
                kernel=forward.kernel,
            )
        if self._references is None or keep is not None:
            self._references = (
                call.formula(self._device, torch.float64, keep),
                call.formula(self._device, call.trial.dtype, keep),
            )
        return self._references

    def outcome(self, backend: str) -> _Outcome:
        trial = self._call.trial
        if trial.dropout and backend in ("flash", "unfused"):
            return _Outcome("refused", "", "its dropout mask cannot be read back")
        try:
            results, passes = self._run(backend)
            expected = self._expected(passes[0])
        except (ValueError, RuntimeError) as error:
            lines = [line.strip() for line in str(error).splitlines()] or [repr(error)]
            if not lines[0].startswith(_NO_BACKEND):
                return _Outcome("FAILED", "", lines[0])
            reason = next(line for line in lines if line.startswith(f"{backend}: "))
            return _Outcome("refused", "", reason.removeprefix(f"{backend}: "))
        shares = _share_of_bound(results, *expected, torch.finfo(trial.dtype).eps)
        worst = max(shares, key=shares.__getitem__)
        kernels = ", ".join(dict.fromkeys(each.kernel for each in passes))
        verdict = "ok" if shares[worst] <= 1 else "FAILED"
        return _Outcome(verdict, f"{shares[worst]:.2f} {worst}", kernels)


def judges_for(device: torch.device) -> dict[str, _Judge]:
    return {trial.name: _Judge(trial, device) for trial in _TRIALS}


def outcomes(judges: dict[str, _Judge], backend: str) -> Iterator[tuple[str, _Outcome]]:
    """Each call that ran, as it ends, and then the refusals: as one, if there is nothing else."""
    refusals = {}
    for name, judge in judges.items():
        outcome = judge.outcome(backend)
        if outcome.verdict == "refused":
            refusals[name] = outcome
        else:
            yield name, outcome
    if len(refusals) == len(judges):
        refusals = {_EVERY_CALL: refusals[_TRIALS[0].name]}
    yield from refusals.items()


def run(arguments: argparse.Namespace) -> int:
    row = "{:<10}{:<25}{:<9}{:<13}{}".format
    print(*_describe_machine(arguments.device), "", sep="\n")
    print(row("backend", "call", "verdict", "error/bound", "kernels or reason"))
    judges = judges_for(arguments.device)
    verdicts = []
    for backend in arguments.backend or options.BACKENDS:
        for name, outcome in outcomes(judges, backend):
            verdicts += [outcome.verdict] * (len(judges) if name == _EVERY_CALL else 1)
            # A kernel that takes the process down leaves the rows before it on the screen.
            print(row(backend, name, *outcome), flush=True)
    passed, failed = verdicts.count("ok"), verdicts.count("FAILED")
    print(f"\n{passed} ok, {failed} failed, {verdicts.count('refused')} refused")
    return 0 if passed and not failed else 1
