"""Entries of a state dict that say more to torch.distributed.checkpoint than to anyone else."""

import copy
import sys
from typing import Any, Self

from torch import Tensor

from .internals import STAGING_MODULE, without_subclass_functions

# After these, each element still stands for what it did.
_KEEP_MEANING = frozenset(
    {
        *("to", "cpu", "cuda", "pin_memory", "clone", "contiguous", "detach"),
        *("bfloat16", "half", "float", "double", "add", "sub", "mul", "div", "lerp"),
        *("empty_like", "zeros_like", "new_empty"),
    }
)
_LAST_WEIGHTS_ONLY_PROTOCOL = 3


class StoredTensor(Tensor):
    """An ordinary tensor with the checkpoint library's hooks, which its copies keep.

    The library asks two things through no hook, so `size` and `data_ptr` look at who is asking.
    """

    @classmethod
    def of(cls, tensor: Tensor, **details: Any) -> Self:
        """The same memory, as this class."""
        with without_subclass_functions():
            alias: Any = tensor.detach()
        alias.__class__ = cls
        vars(alias).update(details)
        stored: Self = alias
        return stored

    def plain(self) -> Tensor:
        """The same memory, as the class that it came from."""
        with without_subclass_functions():
            return self.detach()

    def check_stored(self, name: str, stored: Any) -> None:
        """Raises unless what a checkpoint has under that name may be loaded here."""
        raise NotImplementedError

    def size(self, *args: Any, **kwargs: Any) -> Any:
        # The load planner, like trainers' copies of it, refuses every stored size but this one.
        caller = sys._getframe(1)
        is_planner = not args and {"fqn", "md", "obj"} <= {*caller.f_code.co_varnames}
        if is_planner and caller.f_locals.get("obj") is self:
            self.check_stored(caller.f_locals["fqn"], caller.f_locals["md"])
            return caller.f_locals["md"].size
        return super().size(*args, **kwargs)

    def data_ptr(self) -> int:
        # `async_save` stages a tensor that has an address in a plain one, and others in their like.
        is_staged = sys._getframe(1).f_globals.get("__name__") == STAGING_MODULE
        return 0 if is_staged else super().data_ptr()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with without_subclass_functions():
            result = function(*args, **kwargs or {})
        if getattr(function, "__name__", None) not in _KEEP_MEANING:
            return result
        source = args[0] if args else None
        if not isinstance(source, StoredTensor) or result is source or result.requires_grad:
            return result
        return source.of(result, **vars(source))

    def __deepcopy__(self, memo: Any) -> Self:
        return self.of(copy.deepcopy(self.plain(), memo), **vars(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        # `torch.save` writes a plain tensor. A process that saves for this one gets the details.
        if protocol <= _LAST_WEIGHTS_ONLY_PROTOCOL:
            return self.plain().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]
        return self.of, (self.plain(),), vars(self)

    def __setstate__(self, details: dict[str, Any]) -> None:
        vars(self).update(details)


def plain(value: Any) -> Any:
    return value.plain() if isinstance(value, StoredTensor) else value
