"""Every private name of PyTorch that the package uses. A new release is checked against these."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.fx.experimental import proxy_tensor
from torch.utils import _python_dispatch, _pytree

_Function = TypeVar("_Function", bound=Callable[..., Any])

STAGING_MODULE = "torch.distributed._state_dict_utils"

_guards: Any = torch._C._dynamo.guards

RecordingMode = proxy_tensor.ProxyTorchDispatchMode
after_backward = torch.autograd.Variable._execution_engine.queue_callback
are_transforms_active = torch._C._are_functorch_transforms_active
assert_async = torch._assert_async
checkpoint_hooks = torch.utils.checkpoint._checkpoint_hook
copy_each = torch._foreach_copy_
current_backward = torch._C._current_graph_task_id
disable_dynamo = _disable_dynamo
dispatch_mode_count = torch._C._len_torch_dispatch_stack
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_deterministic = torch._C._get_deterministic_algorithms
is_forward_mode_enabled = torch._C._is_fwd_grad_enabled
is_jit_tracing = torch._C._is_tracing
is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
pytree = _pytree
scaled_mm = torch._scaled_mm
sdpa_choice = torch._fused_sdp_choice
tree_map_only = _pytree.tree_map_only
without_dispatch_modes = _python_dispatch._disable_current_modes
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
wrapper_depth = torch._C._functorch.maybe_get_level  # Of the transform that made the outermost
zeros_without_memory = torch._efficientzerotensor

_T = TypeVar("_T")


def run_at_trace_time(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the seconds that importing Dynamo takes."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def replace_checkpoint_hooks(hooks: type) -> None:
    torch.utils.checkpoint._checkpoint_hook = hooks  # type: ignore[assignment, misc]


def local_tensor(distributed: Any) -> Tensor:
    """A `DTensor`'s own part, without what `to_local` records for autograd."""
    local: Tensor = distributed._local_tensor
    return local


def current_stream(gpu: int) -> int:
    return torch._C._cuda_getCurrentRawStream(gpu)


def allocator_on(gpu: int) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """`torch.empty_strided` on that GPU, or on the CPU for -1, with no dispatch where it can be."""
    if gpu < 0:
        return _guards._empty_strided_cpu  # type: ignore[no-any-return]
    if gpu == torch._C._cuda_getDevice():
        return _guards._empty_strided_cuda  # type: ignore[no-any-return]
    return lambda shape, strides, dtype: torch.empty_strided(
        shape, strides, dtype=dtype, device=gpu
    )


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether anything watches the module's calls, or every module's."""
    own = module._forward_hooks or module._forward_pre_hooks
    own_backward = module._backward_hooks or module._backward_pre_hooks
    return bool(own or own_backward or torch.nn.modules.module._has_any_global_hook())  # type: ignore[no-untyped-call]


def release_saved_tensors(ctx: Any) -> None:
    """Within a Function's backward. It does nothing if the graph is to be retained."""
    ctx.maybe_clear_saved_tensors()


def is_known_to_hold(condition: bool) -> bool:
    """Whether a condition on sizes holds whatever a graph's symbols are. It adds no guard."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def is_in_dual_level() -> bool:
    return forward_ad._current_level >= 0


def exists_only_in_dispatcher(cotangent: Tensor | None) -> bool:
    """True of those of `is_grads_batched`, and of autograd's zeros."""
    is_mapped = torch._C._functorch.is_legacy_batchedtensor
    return cotangent is not None and (is_mapped(cotangent) or cotangent._is_zerotensor())


def forget_dispatch(operator: Any) -> None:
    """A tracer remembers which kernel each key led to, even after another is registered."""
    operator._dispatch_cache.clear()


def version_of(tensor: Tensor) -> int:
    return tensor._version


def transform_layers(
    tensor: Tensor, is_opened: Callable[[Tensor], bool] = is_wrapped
) -> list[Tensor]:
    """The tensor, and what is inside each wrapper that `torch.func` gave it."""
    layers = [tensor]
    while is_opened(layers[-1]):
        layers.append(torch._C._functorch.get_unwrapped(layers[-1]))
    return layers


def without_derivatives(tensor: Tensor) -> Tensor:
    """What is inside the outer wrappers that come from `torch.func`'s derivatives."""
    return transform_layers(tensor, torch._C._functorch.is_gradtrackingtensor)[-1]


def transform_depth() -> int:
    """How many transforms are running."""
    return torch._C._functorch.maybe_current_level() or 0


def has_tracing_mode() -> bool:
    """Whether a dispatch mode fakes or records the operators, and does not just watch them."""
    return any(mode.is_infra_mode() for mode in _python_dispatch._get_current_dispatch_mode_stack())


def recorded_node(tensor: Tensor, mode: Any) -> torch.fx.Node:
    """What stands for the tensor in the graph of a `RecordingMode`."""
    return proxy_tensor.get_proxy_slot(tensor, mode.tracer).proxy.node


def writes_in_place(node: torch.fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def indexing_under_vmap() -> Any:
    """The mode in which FlexAttention lets a rule index a tensor with its scalar arguments."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


def with_side_effects(function: Callable[[], _T]) -> _T:
    """Calls it. Dynamo would refuse a side effect within a checkpoint, even one that is undone."""
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer

    return _disable_side_effect_safety_checks_for_current_subtracer(function)


def size_known_at_run_time(least: int) -> Any:
    """For a fake kernel. `new_dynamic_size` would break the graph unless `fullgraph` is set."""
    from torch._library.fake_impl import allocate_size

    allocate: Any = allocate_size
    return allocate(torch.library.get_ctx()._shape_env, least)


def example_of(size: Any, unknown: int) -> int:
    """The value that a symbolic size has in the call being traced, without a guard on it.

    `unknown` stands for each symbol that depends on data, so related sizes stay related.
    """
    node = size.node
    if node.hint is not None:
        return int(node.hint)
    shapes = node.shape_env
    has_new_name = hasattr(shapes, "backed_var_to_val")
    known = node.expr.xreplace(shapes.backed_var_to_val if has_new_name else shapes.var_to_val)
    return int(known.subs(dict.fromkeys(known.free_symbols, unknown)))


def holds_by_guard(condition: Any) -> bool:
    """A condition on sizes, which a trace then guards on. False if it depends on data."""
    if isinstance(condition, torch.SymBool):
        return bool(condition.node.guard_or_false("", 0))
    return bool(condition)


@run_at_trace_time
def has_memory_budget() -> bool:
    from torch._functorch import config

    return bool(config.activation_memory_budget < 1)


@run_at_trace_time
def may_break_graph() -> bool:
    if torch.compiler.is_exporting():
        return False
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.error_on_graph_break)
