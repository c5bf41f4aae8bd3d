"""What Transformers' two interfaces leave undone, added to each model class.

A model with another attention implementation runs as before.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch
from transformers import PreTrainedModel

from .._base.internals import run_at_trace_time
from . import _documents, _keywords
from ._documents import KEYWORD, LENGTHS, Documents, thread

NAME = "transformer_engine_rocm"
# Their recurrent layers or patches take no notice of packing.
_NEVER_PACKED = ("blt", "jamba", "minimax", "recurrent_gemma", "zaya")
# Only Transformers' optional kernels reset these between documents. Older versions do not say so.
_RECURRENT_LAYERS = ("conv", "hybrid", "linear_attention", "mamba")


def adapt_all() -> None:
    """Adapts the model classes that exist, and those defined later."""
    prepare = PreTrainedModel.__init_subclass__.__func__  # type: ignore[attr-defined]

    def prepare_and_adapt(cls: type, /, **options: Any) -> None:
        prepare(cls, **options)
        _adapt(cls)

    PreTrainedModel.__init_subclass__ = classmethod(prepare_and_adapt)  # type: ignore[assignment, method-assign, unused-ignore]
    for model_class in _descendants(PreTrainedModel):
        _adapt(model_class)


def _descendants(base: type) -> set[type]:
    children: list[type] = base.__subclasses__()
    return set(children).union(*map(_descendants, children))


def _adapt(model_class: type) -> None:
    # GIT and SAM look their attention up by name, in tables that have no place for ours.
    module = sys.modules.get(model_class.__module__)
    for name, table in getattr(module, "__dict__", {}).items():
        if name.endswith("ATTENTION_CLASSES") and isinstance(table, dict) and "eager" in table:
            table.setdefault(NAME, table["eager"])
    if inspect.isfunction(forward := vars(model_class).get("forward")):
        model_class.forward = _with_documents(forward)  # type: ignore[attr-defined]


def _with_documents(forward: Callable[..., Any]) -> Callable[..., Any]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    names = tuple(each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD)
    _keywords.PASSED_THROUGH.update(names)
    takes_keywords = any(each.kind == each.VAR_KEYWORD for each in parameters)
    takes_text = "input_ids" in names or "decoder_input_ids" in names
    takes_pairs = "input_ids" in names and "decoder_input_ids" in names

    @functools.wraps(forward)
    def forward_with_documents(self: PreTrainedModel, *args: Any, **kwargs: Any) -> Any:
        if KEYWORD in kwargs and not (takes_text and _is_same_text(names, args, kwargs)):
            # A tower, whose pictures or sound the text's lengths would cut.
            of_text = (KEYWORD, "seq_idx", *LENGTHS)
            kwargs = {name: value for name, value in kwargs.items() if name not in of_text}
        documents, outer = None, thread.running.documents
        if takes_text and _uses_us(self.config):
            arguments = _by_name(names, args, kwargs)
            if takes_pairs and arguments.get("input_ids") is not None:
                _documents.refuse_packed_pairs(arguments)
            else:
                documents = _documents.find(arguments, outer)
            if documents is not None and not _keeps_documents_apart(self):
                _documents.refuse(documents, "some of the model's own layers read across them")
            if documents is not None and takes_keywords:
                for name, value in _as_keywords(documents).items():
                    if name == KEYWORD or (name not in names and arguments.get(name) is None):
                        kwargs[name] = value

        if documents is None and outer is None:
            return forward(self, *args, **kwargs)
        has_masked = thread.running.has_masked
        thread.running.documents, thread.running.has_masked = documents, False
        try:
            return forward(self, *args, **kwargs)
        finally:
            thread.running.documents, thread.running.has_masked = outer, has_masked

    return forward_with_documents


def _by_name(
    names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    # PyTorch 2.9's compiler takes zip's strict=False for True.
    return {**{name: args[n] for n, name in enumerate(names[: len(args)])}, **kwargs}


def _is_same_text(names: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an inner model gets the tokens that the outer one found packed."""
    outer: Documents = kwargs[KEYWORD]
    shape = _documents.text_shape(_by_name(names, args, kwargs))
    if outer.rows is None or shape is None or shape[1] == outer.rows:
        return True
    _documents.refuse(outer, _documents.OTHER_ROWS)
    return False


def _uses_us(config: Any) -> bool:
    parts = (getattr(config, name, None) for name in config.sub_configs)
    return config._attn_implementation == NAME or any(
        getattr(part, "_attn_implementation", None) == NAME for part in parts
    )


def _keeps_documents_apart(model: PreTrainedModel) -> bool:
    if model.config.model_type in _NEVER_PACKED:
        return False
    kinds = getattr(model.config, "layer_types", None)
    kinds = kinds or getattr(model.config, "layers_block_type", None) or ()
    if any(kind in _RECURRENT_LAYERS for kind in kinds) and not _has_recurrent_kernels():
        return False
    return any(_attends_through_us(type(each).__module__) for each in model.modules())


@run_at_trace_time
def _has_recurrent_kernels() -> bool:
    return torch.cuda.is_available() and any(map(find_spec, ("causal_conv1d", "kernels")))


@run_at_trace_time
def _attends_through_us(source: str) -> bool:
    """Encoders with attention of their own also convolve, pool or keep only a mask's first row."""
    module = sys.modules.get(source)
    return hasattr(module, "ALL_ATTENTION_FUNCTIONS") or hasattr(module, "create_causal_mask")


def _as_keywords(documents: Documents) -> dict[str, Any]:
    """Also in the forms that Transformers' own sparse, convolutional and recurrent layers read."""
    keywords: dict[str, Any] = {KEYWORD: documents}
    if documents.lengths is not None:
        keywords.update(zip(LENGTHS, documents.lengths, strict=True))
    segments = documents.segments
    if segments is not None and (documents.lengths or _documents.may_read(segments)):
        keywords["seq_idx"] = segments.int()
    return keywords
