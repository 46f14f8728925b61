"""Every private name of torch and PyG that the package reads.

They are looked for once, at import. If a release lacks one, `MISSING` lists it, the functions here
give their cautious answer, and every call takes PyG's path or plain PyTorch.
"""

from __future__ import annotations

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from operator import attrgetter
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, TypeVar

import torch
import torch._dynamo
import torch.utils.checkpoint
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Module
from torch.nn.modules import module as torch_module
from torch_geometric.nn import GCN2Conv, GCNConv, MessagePassing

Subclass = TypeVar("Subclass", bound=Tensor)

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_MESSAGE_HOOKS = tuple(
    f"_{step}_forward_{kind}"
    for step in ("propagate", "message", "aggregate", "message_and_aggregate", "edge_update")
    for kind in ("pre_hooks", "hooks")
)
LISTENER = (
    "nasc_kernels"  # The key of our own hook on `propagate`, which is no reason to fall back.
)
CODE_GENERATOR = "_set_jittable_templates"
COLLECTORS = ("_check_input", "_collect", "_index_select", "_lift", "_set_size")
# Each name under which a class keeps a version of `propagate` or `edge_updater`.
DRIVER_NAMES = {
    prefix + driver: driver
    for driver in ("propagate", "edge_updater")
    for prefix in ("", "_orig_", "_jinja_")
}
_GCN_CACHES = ("_cached_edge_index", "_cached_adj_t")

REQUIRED = (
    "torch._C.DisableTorchFunction",
    "torch._C.DisableTorchFunctionSubclass",
    "torch._C._DisableFuncTorch",
    "torch._C._VariableFunctions.index_select",
    "torch._C._are_functorch_transforms_active",
    "torch._C._current_graph_task_id",
    "torch._C._is_fwd_grad_enabled",
    "torch._C._is_tracing",
    "torch._C._len_torch_dispatch_stack",
    "torch._C._will_engine_execute_node",
    "torch._dynamo.symbolic_convert.InstructionTranslator.current_tx",
    "torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack",
    "torch.autograd._unsafe_preserve_version_counter",
    "torch.autograd.forward_ad._current_level",
    "torch.compiler._is_exporting_flag",
    "torch.Tensor._backward_hooks",
    "torch.Tensor._make_wrapper_subclass",
    "torch.Tensor._version",
    *(f"torch.nn.modules.module._global{name}" for name in _MODULE_HOOKS),
    *(f"MessagePassing.{name}" for name in (*_MODULE_HOOKS, *_MESSAGE_HOOKS)),
    "MessagePassing._modules",
    "MessagePassing._parameters",
    "MessagePassing._set_jittable_templates",
    "MessagePassing.inspector._cls",
    *(f"{layer}.{name}" for layer in ("GCNConv", "GCN2Conv") for name in _GCN_CACHES),
    # After a colon comes a function's variable or inner function, as `enclosing_checkpoints` reads.
    "torch.utils.checkpoint.CheckpointFunction.backward:ctx",
    "torch.utils.checkpoint.CheckpointFunction.forward:ctx",
    "torch.utils.checkpoint._checkpoint_hook.__init__:unpack_hook:frame",
    "torch.utils.checkpoint._checkpoint_hook.__init__:unpack_hook:gid",
    "torch.utils.checkpoint._checkpoint_without_reentrant_generator:new_frame",
    "torch.utils.checkpoint.checkpoint:gen",
)


class _Probe(MessagePassing):
    def propagate(self) -> None:
        """With this override, PyG generates no code when the layer is built."""


def find_missing() -> tuple[str, ...]:
    owners = SimpleNamespace(
        torch=torch,
        MessagePassing=_Probe(),
        GCNConv=SimpleNamespace(**GCNConv.__annotations__),
        GCN2Conv=SimpleNamespace(**GCN2Conv.__annotations__),
    )
    missing = []
    for name in REQUIRED:
        path, *inside = name.split(":")
        try:
            found = attrgetter(path)(owners)
            if inside and not _has_variable(inspect.unwrap(found).__code__, *inside):
                missing.append(name)
        except AttributeError:
            missing.append(name)
    return tuple(missing)


def _has_variable(code: CodeType, name: str, *inside: str) -> bool:
    if not inside:
        return name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)
    inner = (each for each in code.co_consts if isinstance(each, CodeType) and each.co_name == name)
    return any(_has_variable(each, *inside) for each in inner)


MISSING = find_missing()
_TELLS_SAVE_HOOKS = hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")  # From 2.8.


def portable_reason() -> str | None:
    """Why this call may use nothing but torch's own operations, if that is so."""
    if MISSING:
        reason = f"this version of torch or PyG lacks {MISSING[0]}"
        if not torch.compiler.is_compiling():
            _warn_once(reason)
        return reason
    if torch.jit.is_tracing():
        return "under torch.jit.trace"
    if in_export() and _in_onnx_export():
        return "under ONNX export"
    return None


@torch.compiler.assume_constant_result  # Or a strict export would take it to be False.
def _in_onnx_export() -> bool:
    return torch.onnx.is_in_onnx_export()


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"nasc_kernels runs no kernels, because {reason}", stacklevel=1)


def is_traced(tensor: Tensor) -> bool:
    """Whether something must see this call's operations: a compiler, a tracer or a mode."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in PLAIN_TYPES
        or tensor.is_meta
        or bool(MISSING)
        or torch._C._len_torch_dispatch_stack() > 0
        or torch.jit.is_tracing()
    )


def is_plainly_eager(tensor: Tensor) -> bool:
    """In one quick test: not `is_traced`, `in_transform` or `may_be_checkpointed`."""
    return not (
        torch.compiler.is_compiling()
        or type(tensor) not in PLAIN_TYPES
        or tensor.is_meta
        or MISSING
        or not _TELLS_SAVE_HOOKS
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        or not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
        or torch._C._current_graph_task_id() != -1
    )


def has_memory(tensor: Tensor) -> bool:
    """Whether a kernel can read it. Batched, sparse, wrapped and symbolically zero ones cannot."""
    try:
        return tensor.data_ptr() != 0 or tensor.numel() == 0
    except RuntimeError:
        return False


def in_export() -> bool:
    # In older torch, `torch.compiler.is_exporting()` is also true under torch.compile.
    if MISSING or torch.compiler._is_exporting_flag:
        return True
    return torch.compiler.is_dynamo_compiling() and _in_strict_export()


@torch.compiler.assume_constant_result
def _in_strict_export() -> bool:
    """Torch 2.7 does not set its flag for this."""
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return bool(getattr(tracer, "export", False))


def in_transform() -> bool:
    """Whether a `torch.func` transform or forward-mode AD is active."""
    if MISSING:
        return False
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def in_capture(tensor: Tensor) -> bool:
    """Whether work on this tensor is being recorded into a CUDA graph instead of run."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


_raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def stream_handle(tensor: Tensor) -> object:
    """Tells the current stream of a tensor's GPU from the others, without building a `Stream`."""
    if _raw_stream is None or tensor.is_cpu:
        return torch.cuda.current_stream(tensor.device)
    return _raw_stream(tensor.get_device())


def watched(tensor: Tensor) -> Tensor:
    """In place of a new tensor, one on the same memory that `is_untouched` can vouch for."""
    can_watch = hasattr(torch, "_lazy_clone") and hasattr(torch._C, "_is_cow_tensor")
    return torch._lazy_clone(tensor) if can_watch else tensor


def is_untouched(tensor: Tensor) -> bool:
    """Whether nothing has had the address of a `watched` tensor to write to, in or outside torch.

    Its memory is marked as copy-on-write, and torch drops the mark when it gives out the address.
    """
    return hasattr(torch._C, "_is_cow_tensor") and torch._C._is_cow_tensor(tensor)


def in_autocast(tensor: Tensor) -> bool:
    if tensor.is_cpu:
        return torch.is_autocast_enabled("cpu")
    if tensor.is_cuda:
        return torch.is_autocast_enabled("cuda")
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def version_of(tensor: Tensor) -> int | None:
    """A count of the changes in place, or None if torch keeps none."""
    return None if MISSING or tensor.is_inference() else tensor._version


def same_version(tensor: Tensor) -> AbstractContextManager[None]:
    """On leaving, the count of changes is as it was."""
    return torch.autograd._unsafe_preserve_version_counter(tensor)


def is_view_of_parameter(tensor: Tensor) -> bool:
    return isinstance(getattr(tensor, "_base", None), torch.nn.Parameter)


def tensor_without_memory(
    cls: type[Subclass], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Subclass:
    """Its `__torch_dispatch__` is also asked for its layout."""
    return Tensor._make_wrapper_subclass(
        cls, shape, dtype=dtype, device=device, dispatch_layout=True
    )


def without_subclass_handlers() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunctionSubclass()


def without_function_handlers() -> AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()


def resets_hooks(function: object, args: Any) -> bool:
    """Whether this is the call that autograd makes on a tensor in the middle of a write to it."""
    return function == Tensor._backward_hooks.__set__ and args[1] is None  # type: ignore[union-attr]


def emulated_cpu_dtypes() -> frozenset[torch.dtype]:
    """The half-precision dtypes that this CPU has no matrix instructions for."""
    tests = {
        torch.bfloat16: "_is_mkldnn_bf16_supported",
        torch.float16: "_is_mkldnn_fp16_supported",
    }
    present = torch.backends.mkldnn.is_available()
    return frozenset(
        dtype
        for dtype, name in tests.items()
        if not (present and getattr(torch.ops.mkldnn, name, bool)())
    )


def outside_modes() -> AbstractContextManager[None]:
    """Make plain tensors that can outlive the caller's inference mode or transform."""
    return _leave_modes() if torch.is_inference_mode_enabled() or in_transform() else nullcontext()


@contextmanager
def _leave_modes() -> Iterator[None]:
    transforms_off = nullcontext() if MISSING else torch._C._DisableFuncTorch()
    with transforms_off, torch.inference_mode(False), torch.no_grad():
        yield


def outside_transforms() -> AbstractContextManager[Any]:
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


def is_awaited(node: Any) -> bool:
    """Whether the backward pass that is running may need a gradient to reach this node."""
    return node is not None and (
        hasattr(node, "variable") or torch._C._will_engine_execute_node(node)
    )


def awaited(ctx: Any, names: Sequence[str]) -> list[str]:
    """Of the names of a Function's tensors, those whose gradient `is_awaited`."""
    pairs = zip(names, ctx.next_functions, strict=True)
    return [name for name, (node, _) in pairs if is_awaited(node)]


def in_function_forward() -> bool:
    """Whether this is the forward of an autograd Function."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def current_saver() -> object:
    """Identifies the innermost checkpoint or other hooks on saved tensors, if there are any."""
    if _TELLS_SAVE_HOOKS:
        return torch._C._autograd._top_saved_tensors_default_hooks(False)
    return next(enclosing_checkpoints(), None)


def without_saver() -> AbstractContextManager[None]:
    """Save tensors as they are, for work that an enclosing checkpoint must not count."""
    if current_saver() is None:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def may_be_checkpointed() -> bool:
    """A quick test that is True wherever `enclosing_checkpoints` would find one."""
    if MISSING or torch.is_inference_mode_enabled():
        return False
    return (
        not _TELLS_SAVE_HOOKS
        or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None
        or not torch._C._is_fwd_grad_enabled()  # As in a Function's forward.
        or torch._C._current_graph_task_id() != -1
    )


def enclosing_checkpoints() -> Iterator[tuple[object, Hashable | None]]:
    """The `torch.utils.checkpoint` calls on the stack, from the innermost.

    Each comes as an object that lives until its backward, and, if it is being recomputed, as a
    value that tells this recomputation from the next.
    """
    frame: FrameType | None = sys._getframe()
    home = vars(torch.utils.checkpoint)
    while frame is not None:
        if frame.f_globals is home:
            function, names = frame.f_code.co_name, frame.f_locals
            if function == "checkpoint" and "gen" in names:
                names = names["gen"].gi_frame.f_locals
            if (region := names.get(_REGION_NAMES.get(function, ""))) is not None:
                again = names.get("gid", torch._C._current_graph_task_id())
                yield region, again if function in ("backward", "unpack_hook") else None
        frame = frame.f_back


_REGION_NAMES = {
    "forward": "ctx",
    "backward": "ctx",
    "checkpoint": "new_frame",
    "unpack_hook": "frame",
}


def as_listener(hook: Callable[..., Any]) -> Callable[..., Any]:
    """Mark a forward hook as our own, so that it changes no route."""
    setattr(hook, LISTENER, True)
    return hook


def has_hooks(module: Module) -> bool:
    """Whether the module has forward or backward hooks, other than our own."""
    if MISSING or module._backward_hooks or module._backward_pre_hooks:
        return True
    if not (module._forward_hooks or module._forward_pre_hooks):
        return False
    hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
    return not all(hasattr(hook, LISTENER) for hook in hooks)


def own_index_select() -> Callable[..., Tensor]:
    """What a torch function mode sees of `torch.index_select`, for which PyG puts a wrapper."""
    return torch.index_select if MISSING else torch._C._VariableFunctions.index_select


def has_global_hooks() -> bool:
    return bool(
        MISSING
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def own_parameters(module: Module) -> dict[str, Any]:
    """Those that are stored as they are read. Reading a parametrized one would compute it."""
    return {} if MISSING else module._parameters


def part(module: Module, name: str) -> Any:
    """`getattr` for a submodule or parameter. That raises an error inside before it finds one."""
    if not MISSING:
        if name in module._modules:
            return module._modules[name]
        if name in module._parameters:
            return module._parameters[name]
    return getattr(module, name)


def message_hooks(conv: MessagePassing) -> str | None:
    """The first kind of message-passing hook that the layer has."""
    stored = conv.__dict__
    for kind in _MESSAGE_HOOKS:
        if stored[kind] and list(stored[kind]) != [LISTENER]:
            return kind[1:]
    return None


def propagate_hooks(conv: MessagePassing) -> dict[Any, Any]:
    """Where `register_propagate_forward_hook` puts a hook. A compiler cannot follow that method."""
    return conv._propagate_forward_hooks


@contextmanager
def hooks_despite_compiler(conv: MessagePassing) -> Iterator[None]:
    """The `propagate` that PyG generates skips its hooks when it is compiled.

    So under a compiler the layer runs the one written in Python, as PyG has it do for explainers.
    """
    own = conv.__dict__
    is_generated = "propagate" not in own and type(conv).propagate.__module__.endswith("_propagate")
    if not (is_generated and _may_be_compiled(conv)):
        yield
        return
    own["propagate"] = conv._orig_propagate
    try:
        yield
    finally:
        own.pop("propagate", None)


def _may_be_compiled(module: Module) -> bool:
    """Also after a graph break, where this frame runs eagerly and the module's is compiled."""
    if torch.compiler.is_compiling() or getattr(module, "_compiled_call_impl", None) is not None:
        return True
    callback = getattr(torch._C._dynamo.eval_frame, "get_eval_frame_callback", None)
    return callback is None or callback() is not None


def take_attention_hooks(conv: MessagePassing) -> dict[int, Callable[..., Any]]:
    """Remove and return the hooks with which `AttentionExplainer` reads a layer's weights."""
    hooks = None if MISSING else conv._message_forward_hooks
    if not hooks:
        return {}
    origin = "torch_geometric.explain.algorithm.attention_explainer"
    own = [key for key, hook in hooks.items() if getattr(hook, "__module__", None) == origin]
    return {key: hooks.pop(key) for key in own}


def restore_message_hooks(conv: MessagePassing, hooks: dict[int, Callable[..., Any]]) -> None:
    conv._message_forward_hooks.update(hooks)


def gcn_cache_name(for_sparse_tensor: bool) -> str:
    """The attribute in which PyG's `cached=True` keeps the normalised graph."""
    return _GCN_CACHES[for_sparse_tensor]


def generate_code_as(layer: MessagePassing, cls: type, *args: Any, **kwargs: Any) -> None:
    """Have PyG generate `propagate` for `cls`, as it does when the first instance is built."""
    own = type(layer)
    layer.__class__ = layer.inspector._cls = cls
    try:
        layer._set_jittable_templates(*args, **kwargs)
    finally:
        layer.__class__ = own


def retype(layer: Module, cls: type) -> None:
    """Change a layer's class in place."""
    old, layer.__class__ = type(layer), cls
    if MISSING or not isinstance(layer, MessagePassing):
        return
    layer.inspector._cls = cls
    # Explainers leave a `propagate` on the instance. Seeing it, PyG would lose the class's own.
    left = vars(layer).pop("propagate", None)
    layer._set_jittable_templates()  # No instance of the class may have been built yet.
    versions = [getattr(old, name, None) for name in DRIVER_NAMES]
    if left is not None and getattr(left, "__func__", left) not in versions:
        layer.propagate = left
    elif layer.explain or layer.decomposed_layers != 1:
        layer.propagate = layer._orig_propagate
