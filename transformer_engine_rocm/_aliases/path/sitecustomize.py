"""Registers our `attn_implementation` with Transformers as soon as a program imports its models.

Every Python process under `run` starts with this, so it imports nothing of weight.
"""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys


class _RegisterOnImport:
    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name != "transformers.modeling_utils":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        assert spec is not None and spec.loader is not None
        execute = spec.loader.exec_module

        def execute_and_register(module: object) -> None:
            execute(module)  # type: ignore[arg-type]
            with contextlib.suppress(ImportError):  # An older Transformers keeps to its own.
                importlib.import_module("transformer_engine_rocm.huggingface")

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def _run_the_hidden_one() -> None:
    """Python runs only the first module of this name."""
    here = os.path.dirname(os.path.realpath(__file__))
    folders = [os.path.realpath(folder) for folder in sys.path]
    later = [folder for folder in folders[folders.index(here) :] if folder != here]
    spec = importlib.machinery.PathFinder.find_spec(__name__, later)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _RegisterOnImport())
_run_the_hidden_one()
