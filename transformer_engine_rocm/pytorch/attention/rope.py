"""Rotary position embeddings."""

from collections.abc import Callable
from typing import Any, Self

import torch

from ..._base.checks import check_integer, check_number, check_option
from ..._ops.heads import is_fused, rotate
from ..._ops.rotation import Rotation
from ..distributed._split import check_divisible
from ..module._base import materialize, resolve_device
from ..module._checks import check_floating_tensor
from ..module._sequences import ALL_TOKENS, TokenShare, check_index_vector, locate_tokens
from ._unrounded import HALF_DTYPES, plain, unrounded

__all__ = ["RotaryPositionEmbedding", "apply_rotary_pos_emb"]

TENSOR_FORMATS = ("sbhd", "bshd", "thd")


class RotaryPositionEmbedding(torch.nn.Module):
    """Makes the angles that `apply_rotary_pos_emb` and the modules' `rotary_pos_emb` take.

    The first r = int(dim * rotary_percent) channels of a head rotate, pair k by
    position * rotary_base^(-2k/r). When `seq_len_interpolation_factor` and
    `pretrained_max_position_embeddings` are both set, positions are divided by the larger of the
    factor and max_seq_len / pretrained_max_position_embeddings.

    The angles and `inv_freq` stay float32 when they are cast to 16 bits, as FSDP would cast them.
    """

    inv_freq: torch.Tensor

    def __init__(
        self,
        dim: int,
        rotary_percent: float = 1.0,
        seq_len_interpolation_factor: float | None = None,
        pretrained_max_position_embeddings: int | None = None,
        rotary_base: float = 10000.0,
        interleaved: bool = False,
    ) -> None:
        super().__init__()
        check_integer("dim", dim, 1)
        check_number("rotary_percent", rotary_percent, 0, 1)
        check_number("rotary_base", rotary_base, 1)
        if seq_len_interpolation_factor is not None:
            check_number("seq_len_interpolation_factor", seq_len_interpolation_factor, 0)
        if pretrained_max_position_embeddings is not None:
            check_integer(
                "pretrained_max_position_embeddings", pretrained_max_position_embeddings, 1
            )
        self.rotary_dim = int(dim * rotary_percent)
        self.seq_len_interpolation_factor = seq_len_interpolation_factor
        self.pretrained_max_position_embeddings = pretrained_max_position_embeddings
        self.rotary_base = rotary_base
        self.interleaved = interleaved
        self.register_buffer("inv_freq", self._frequencies(resolve_device(None)))

    def reset_parameters(self) -> None:
        """Computes `inv_freq` anew, first allocating it if it is on the meta device."""
        materialize(self)
        self.inv_freq = self._frequencies(self.inv_freq.device)

    def forward(self, max_seq_len: int, offset: int = 0) -> torch.Tensor:
        """Float32 angles `[max_seq_len, 1, 1, r]` for the positions from `offset` on."""
        check_integer("max_seq_len", max_seq_len, 0)
        positions = (torch.arange(max_seq_len, device=self.inv_freq.device) + offset).float()
        factor, trained = self.seq_len_interpolation_factor, self.pretrained_max_position_embeddings
        if factor is not None and trained is not None:
            positions = positions / max(factor, max_seq_len / trained)
        if self.inv_freq.dtype in HALF_DTYPES:  # A loader has replaced its data.
            self.inv_freq = self._before_rounding(self.inv_freq)
        angles = positions[:, None] * self.inv_freq
        both = torch.stack((angles, angles), dim=-1 if self.interleaved else -2)
        return unrounded(both.flatten(1)[:, None, None])

    def register_buffer(
        self, name: str, tensor: torch.Tensor | None, persistent: bool = True
    ) -> None:
        """Assignments to `inv_freq` come here too."""
        if name == "inv_freq" and tensor is not None:
            is_rounded = tensor.dtype in HALF_DTYPES
            tensor = unrounded(self._before_rounding(tensor) if is_rounded else tensor)
        super().register_buffer(name, tensor, persistent)

    def _frequencies(self, device: torch.device) -> torch.Tensor:
        channel = torch.arange(0, self.rotary_dim, 2, dtype=torch.float32, device=device)
        return torch.reciprocal(self.rotary_base ** (channel / self.rotary_dim))

    def _before_rounding(self, given: torch.Tensor) -> torch.Tensor:
        """The module's frequencies if `given` is their rounding to 16 bits, and else `given`."""
        if given.is_meta:
            return given.float()
        given = plain(given)
        formats = [torch.finfo(each) for each in HALF_DTYPES if (given.to(each) == given).all()]
        for exact in (self._frequencies(given.device), self.inv_freq):
            if exact.is_meta or exact.dtype in HALF_DTYPES or exact.shape != given.shape:
                continue
            exact = plain(exact).to(given.device, torch.float32)
            for info in formats:
                if torch.allclose(given.float(), exact, info.eps, info.eps * info.tiny):
                    return exact
        if given.dtype in HALF_DTYPES and given.shape == self.inv_freq.shape:
            raise ValueError(
                f"inv_freq is {given.dtype}, and is not this module's frequencies rounded; "
                "expected the rotary_base that it was made with, or float32 frequencies"
            )
        return given

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        # Only the device follows: to_empty() must not lose the values, nor a cast change them.
        before = self.inv_freq
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if self.inv_freq is not before:
            device = self.inv_freq.device
            self.inv_freq = self._frequencies(device) if before.is_meta else before.to(device)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars and (key := f"{prefix}inv_freq") in destination:
            destination[key] = plain(destination[key])

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if isinstance(given := state_dict.get(f"{prefix}inv_freq"), torch.Tensor):
            state_dict[f"{prefix}inv_freq"] = self._before_rounding(given)
        self._buffers["inv_freq"] = plain(self.inv_freq)  # PyTorch may swap it for the new one.
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self.inv_freq = unrounded(self.inv_freq)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self.inv_freq = unrounded(self.inv_freq)


class RotatingModule(torch.nn.Module):
    """A layer that takes `rotary_pos_emb`, and keeps it from the casts of its own pre-hooks."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._forward_pre_hooks and (angles := kwargs.get("rotary_pos_emb")) is not None:
            is_pair = isinstance(angles, (tuple, list))
            kwargs["rotary_pos_emb"] = [*map(unrounded, angles)] if is_pair else unrounded(angles)
        return super().__call__(*args, **kwargs)


def _check_angles(name: str, freqs: torch.Tensor, t: torch.Tensor, batch: int) -> None:
    check_floating_tensor(name, freqs)
    if freqs.dtype.itemsize < 4:
        raise TypeError(
            f"{name} is {freqs.dtype}, whose rounding turns far positions wrongly; expected "
            "float32. If FSDP's mixed precision cast it, pass RotaryPositionEmbedding's angles "
            "whole, as it returns them, or set cast_forward_inputs=False"
        )
    if (
        freqs.dim() != 4
        or (freqs.shape[1] != 1 and freqs.shape[1] != batch)
        or freqs.shape[2] != 1
        or freqs.shape[3] % 2 != 0
        or freqs.shape[3] > t.shape[-1]
    ):
        raise ValueError(
            f"{name} has shape {list(freqs.shape)}; expected [positions, 1, 1, r] with r even "
            f"and at most the head size, {t.shape[-1]}"
        )
    if freqs.device != t.device:
        raise ValueError(f"{name} is on {freqs.device}; expected {t.device}")


def _check_start_positions(start_positions: torch.Tensor, batch: int, t: torch.Tensor) -> None:
    check_index_vector("start_positions", start_positions, t.device)
    if start_positions.shape[0] != batch:
        raise ValueError(
            f"start_positions has {start_positions.shape[0]} entries; "
            f"expected one per sequence, {batch}"
        )


def _look_up(name: str, freqs: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    """The angles `[*positions.shape, 1, r]`, from `freqs` of shape `[positions, 1, 1, r]`."""
    outside = (positions < 0) | (positions >= freqs.shape[0])
    if positions.is_cpu and not torch.compiler.is_compiling() and outside.any():
        raise ValueError(
            f"{name} has {freqs.shape[0]} positions; expected it to cover position "
            f"{int(positions[outside].max())}"
        )
    # Raising on a GPU would take a synchronisation, so there such a token becomes NaN.
    angles = freqs[:, 0][positions.masked_fill(outside, 0)]
    return angles.masked_fill(outside[..., None, None], float("nan"))


def rotation_for(
    t: torch.Tensor,
    freqs: torch.Tensor,
    tensor_format: str,
    interleaved: bool,
    *,
    name: str,
    start_positions: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_padded: torch.Tensor | None = None,
    share: TokenShare = ALL_TOKENS,
) -> Rotation:
    """The rotation of `t`'s tokens, for any number of heads. Errors call `freqs` by `name`."""
    if tensor_format == "thd":
        _check_angles(name, freqs, t, batch=1)
        batch, sequence, positions, is_real = locate_tokens(t, cu_seqlens, cu_seqlens_padded, share)
        if start_positions is not None:
            _check_start_positions(start_positions, batch, t)
            positions = positions + start_positions[sequence]
        angles = _look_up(name, freqs, positions * is_real)
    else:
        length, batch = t.shape[tensor_format.index("s")], t.shape[tensor_format.index("b")]
        _check_angles(name, freqs, t, batch if start_positions is None else 1)
        whole = length * share.cp_size
        if share.cp_size > 1:
            check_divisible("the sequence", whole, share.cp_size, None)
        if freqs.shape[0] < whole:
            raise ValueError(f"{name} has {freqs.shape[0]} positions; expected at least {whole}")
        if start_positions is None:
            is_split = share.cp_size > 1
            angles = freqs[share.rows(length, None, t.device)] if is_split else freqs[:length]
        else:
            _check_start_positions(start_positions, batch, t)
            positions = share.rows(length, None, t.device)[:, None] + start_positions
            angles = _look_up(name, freqs, positions)
        if tensor_format == "bshd":
            angles = angles.transpose(0, 1)
    return _rotation_by(angles, t, interleaved)


def rotation_at(
    t: torch.Tensor, freqs: torch.Tensor, positions: torch.Tensor, interleaved: bool
) -> Rotation:
    """The rotation of `t`'s tokens, each of which has its own entry in `positions`."""
    _check_angles("rotary_pos_emb", freqs, t, batch=1)
    return _rotation_by(_look_up("rotary_pos_emb", freqs, positions), t, interleaved)


def _rotation_by(angles: torch.Tensor, t: torch.Tensor, interleaved: bool) -> Rotation:
    angles = angles.to(torch.promote_types(t.dtype, torch.float32))
    if not is_fused(t.shape[-1], t):
        return Rotation.of_angles(angles, interleaved)
    # The kernels take angles, and save them. The caller's may change, or be from inference mode.
    return Rotation(angles.clone() if torch.is_grad_enabled() else angles, None, interleaved)


def apply_rotary_pos_emb(
    t: torch.Tensor,
    freqs: torch.Tensor,
    tensor_format: str = "sbhd",
    start_positions: torch.Tensor | None = None,
    interleaved: bool = False,
    fused: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    cp_size: int = 1,
    cp_rank: int = 0,
) -> torch.Tensor:
    """Rotates the first r channels of `t` by the angles `freqs`, `[positions, 1, 1, r]`.

    Channel k pairs with k + r/2, or 2k with 2k + 1 if `interleaved`. In the thd format positions
    restart at each entry of `cu_seqlens`. `start_positions[i]` is added to sequence i's positions.
    With `cp_size`, `t` is rank `cp_rank`'s share, and the other arguments describe the whole batch.
    The arithmetic is float32 and never synchronises with the host. `fused` has no effect.
    """
    check_option("tensor_format", tensor_format, TENSOR_FORMATS)
    check_floating_tensor("t", t)
    if t.dim() != len(tensor_format):
        raise ValueError(f"t has shape {list(t.shape)}; expected the axes {tensor_format}")
    if check_integer("cp_rank", cp_rank, 0) >= check_integer("cp_size", cp_size, 1):
        raise ValueError(f"cp_rank is {cp_rank}; expected less than cp_size, {cp_size}")
    rotation = rotation_for(
        t,
        freqs,
        tensor_format,
        interleaved,
        name="freqs",
        start_positions=start_positions,
        cu_seqlens=cu_seqlens,
        share=TokenShare(cp_size, cp_rank),
    )
    return rotate(t, rotation)
