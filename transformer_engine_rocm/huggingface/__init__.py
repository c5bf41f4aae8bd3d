"""Importing this registers `attn_implementation="transformer_engine_rocm"` with Transformers."""

import importlib.metadata

_OLDEST = (5, 4)

try:
    _version: str | None = importlib.metadata.version("transformers")
except importlib.metadata.PackageNotFoundError:
    _version = None
if _version is None or tuple(map(int, _version.split(".")[:2])) < _OLDEST:
    _wanted = "transformers>={}.{}".format(*_OLDEST)
    raise ImportError(
        f"transformer_engine_rocm.huggingface needs {_wanted}, and found {_version or 'none'}. "
        f"Run `pip install '{_wanted}'`."
    )

from transformers import AttentionInterface, AttentionMaskInterface  # noqa: E402

from ._attention import attention_forward  # noqa: E402
from ._keywords import PASSED_THROUGH  # noqa: E402
from ._mask import make_mask  # noqa: E402
from ._models import NAME, adapt_all  # noqa: E402

__all__ = ["NAME", "PASSED_THROUGH"]

AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, make_mask)
adapt_all()
