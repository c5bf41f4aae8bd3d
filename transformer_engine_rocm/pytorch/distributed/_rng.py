"""Random streams that differ between ranks, beside the default one that the ranks share."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..._base.checks import check_integer
from ..._base.internals import current_backward, disable_dynamo
from ..._base.replay import Rewind, open_tapes

_T = TypeVar("_T")
_GPU_STATE_BYTES = 16  # Philox's seed and offset
_NO_BACKWARD = -1
_CURRENT_GPU = torch.device("cuda")


def _seeded_state(seed: int) -> Tensor:
    """A state is the CPU generator's followed by a GPU generator's, so it serves either device."""
    cpu_state = torch.Generator().manual_seed(seed).get_state()
    gpu_state = torch.tensor([seed, 0], dtype=torch.uint64, device="cpu").view(torch.uint8)
    return torch.cat([cpu_state, gpu_state])


def _swap_state(state: Tensor, device: torch.device = _CURRENT_GPU) -> Tensor:
    """Puts the state into the CPU's and the device's default generators, and returns theirs."""
    cpu_state, gpu_state = state[:-_GPU_STATE_BYTES], state[-_GPU_STATE_BYTES:]
    old_cpu_state, old_gpu_state = torch.get_rng_state(), gpu_state
    torch.set_rng_state(cpu_state.clone())
    if device.type == "cuda" and torch.cuda.is_available():
        old_gpu_state = torch.cuda.get_rng_state(device)
        torch.cuda.set_rng_state(gpu_state, device)
    return torch.cat([old_cpu_state, old_gpu_state])


class CudaRNGStatesTracker:
    """Named random streams, which `fork` puts in place of PyTorch's default one.

    A stream serves the CPU and the current GPU. Its state is a byte tensor that never changes in
    place, so `get_states` is a snapshot, and `torch.save` can store it.
    """

    _forked: str | None = None
    _rewound_in = _NO_BACKWARD  # The backward pass that last called `set_states`.

    def __init__(self) -> None:
        self.states_: dict[str, Tensor] = {}
        self.seeds_: set[int] = set()

    def reset(self) -> None:
        """Forgets every stream."""
        self.states_, self.seeds_ = {}, set()

    def add(self, name: str, seed: int) -> None:
        """Starts a stream. The name and the seed must both be new."""
        seed = check_integer("seed", seed, 0)
        if seed in self.seeds_:
            raise RuntimeError(f"seed {seed} already exists; expected a new one for each stream")
        if name in self.states_:
            raise RuntimeError(f"the stream {name!r} already exists; expected a new name")
        self.states_[name] = _seeded_state(seed)
        self.seeds_.add(seed)

    def get_states(self) -> dict[str, Tensor]:
        return dict(self.states_)

    def set_states(self, states: Mapping[str, Tensor]) -> None:
        size = torch.get_rng_state().numel() + _GPU_STATE_BYTES
        for name, state in states.items():
            if not isinstance(state, Tensor) or (state.dtype, state.shape) != (
                torch.uint8,
                (size,),
            ):
                raise ValueError(f"states[{name!r}] is {state!r}; expected one from get_states()")
        self.states_ = {name: state.cpu() for name, state in states.items()}
        self._rewound_in = current_backward()

    @contextlib.contextmanager
    def fork(self, name: str = "model-parallel-rng") -> Iterator[None]:
        """Draws from that stream in the block, and leaves the default one where it was."""
        if name not in self.states_:
            raise KeyError(f"the stream {name!r} has not been added; it has {list(self.states_)}")
        backward = current_backward()
        if backward not in (_NO_BACKWARD, self._rewound_in) and torch.is_grad_enabled():
            raise RuntimeError(
                "a forward is being recomputed by an unknown kind of checkpoint, which has not "
                "rewound the RNG tracker; expected te.checkpoint or torch.utils.checkpoint"
            )
        keep_tracker(self)
        outer = self._forked
        if name == outer:
            yield
            return
        outer_state, self._forked = _swap_state(self.states_[name]), name
        if outer is not None:
            self.states_[outer] = outer_state
        try:
            yield
        finally:
            self.states_[name] = _swap_state(outer_state if outer is None else self.states_[outer])
            self._forked = outer


@disable_dynamo
def keep_tracker(tracker: Any) -> None:
    """The running checkpoints will recompute from the tracker's present states."""
    for tape in open_tapes():
        tape.keep(tracker, _snapshot)


def _snapshot(tracker: Any) -> Rewind:
    forked = tracker._forked if isinstance(tracker, CudaRNGStatesTracker) else None
    return partial(_rewound, tracker, _copied(tracker.get_states()), forked)


def _copied(states: Mapping[str, Any]) -> dict[str, Any]:
    """Other libraries' trackers may hand out live generators."""
    return {
        name: state.clone_state() if isinstance(state, torch.Generator) else state
        for name, state in states.items()
    }


@contextlib.contextmanager
def _rewound(tracker: Any, states: Mapping[str, Any], forked: str | None) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(tracker.set_states, dict(tracker.get_states()))
        tracker.set_states(_copied(states))
        if isinstance(tracker, CudaRNGStatesTracker):  # The checkpoint may be inside a `fork`.
            stack.callback(setattr, tracker, "_forked", tracker._forked)
            tracker._forked = forked
        yield


@disable_dynamo
def with_own_stream(rank: int, device: torch.device, function: Callable[[], _T]) -> _T:
    """Calls the function with random numbers that no other `rank` gets from the same seed.

    They follow from one draw of the default CPU generator. Any checkpoint therefore repeats them,
    and ranks stay in step however many numbers each uses.
    """
    # The CPU generator keeps only a seed's low 32 bits, which is where ranks differ.
    seed = int(torch.randint(1 << 62, (), device="cpu")) + rank
    shared = _swap_state(_seeded_state(seed), device)
    try:
        return function()
    finally:
        _swap_state(shared, device)
