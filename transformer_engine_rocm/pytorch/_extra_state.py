"""The `_extra_state` entry of Transformer Engine's checkpoints."""

from typing import Any

import torch


class ExtraStateModule(torch.nn.Module):
    """Saves an empty `_extra_state`, and loads a checkpoint with any such entry or with none."""

    def get_extra_state(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: object) -> None:
        """Discards the state: upstream keeps pickled FP8 scales there, which are unsafe to open."""

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        state_dict.setdefault(f"{prefix}_extra_state", None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
