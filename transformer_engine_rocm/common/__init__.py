"""What Transformer Engine keeps apart from any framework."""

from . import recipe
from ._upstream import explain_absent_names

explain_absent_names(recipe.__name__)

__all__ = ["recipe"]
