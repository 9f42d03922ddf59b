"""Every private name of torch that we use, so that a new release of torch breaks only this file.

torch is imported when a function is called.
"""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple, cast

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray


def has_kernel(overload: str, dispatch_keys: Iterable[str]) -> bool:
    """Unlike `get_kernel`, this does not count a backend-wide fallback, which would do the work somewhere else."""
    import torch

    if not torch._C._dispatch_has_kernel(overload):
        return False
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(overload, key) for key in dispatch_keys)


def registered_name(op: Any) -> str | None:
    """The op's name, such as `aten::add` or `aten::add.Tensor`. None if `op` is no op of torch's."""
    if not type(op).__module__.startswith("torch."):
        return None
    kinds = {kind.__name__ for kind in type(op).__mro__}
    if "CustomOpDef" in kinds:
        return str(op._qualname)
    if "OpOverloadPacket" in kinds:
        return str(op._qualified_op_name)
    return f"{op._schema.name}.{op._overloadname}" if "OpOverload" in kinds else None


def custom_op_modules() -> list[str | None]:
    """The modules in which this process has defined an op with `torch.library.custom_op`."""
    definitions = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
    return [getattr(definition._init_fn, "__module__", None) for definition in definitions.values()]


def copy_on_write(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that shares memory until either tensor is written."""
    import torch

    return torch._lazy_clone(tensor)


def is_still_shared(tensor: torch.Tensor) -> bool:
    """Whether a result of `copy_on_write` has not been written."""
    import torch

    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


def address_of(tensor: torch.Tensor) -> int:
    """The tensor's address, to read. Unlike `data_ptr` and `numpy`, it leaves a result of `copy_on_write` shared."""
    import torch

    return int(torch._C._data_address(tensor)) + int(tensor.storage_offset()) * tensor.itemsize  # type: ignore[attr-defined]


def writes_so_far(tensor: torch.Tensor) -> int:
    """How many ops have written to its memory, in any thread. Under `inference_mode` nothing counts them."""
    return 0 if tensor.is_inference() else tensor._version


def has_int8_instructions() -> bool:
    """Whether `int8_product` is quick here. Otherwise it is a plain loop, or an old torch lacks it."""
    import torch

    mkldnn: Any = torch.backends.mkldnn
    return bool(mkldnn.is_available() and mkldnn.enabled and getattr(torch.cpu, "_is_vnni_supported", bool)())


def int8_product(a: NDArray[Any], b: NDArray[Any]) -> NDArray[Any]:
    """Of two matrices, in INT32. No mode of the user's or of ours sees it."""
    import torch

    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return torch._int_mm(torch.from_numpy(a), torch.from_numpy(b)).numpy()


def function_modes() -> list[Any]:
    """This thread's torch function modes, the innermost last."""
    import torch

    return list(torch.overrides._get_current_function_mode_stack())  # type: ignore[no-untyped-call]


def without_function_modes() -> AbstractContextManager[object]:
    """Hide our own calls of torch from every function mode, which would only slow them down or record them."""
    import torch

    return cast(AbstractContextManager[object], torch._C.DisableTorchFunction())


def viewed_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that it is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


class Operator(NamedTuple):
    """An op as the dispatcher sees it."""

    name: str  # Without the underscore of the in-place form.
    parameters: tuple[str, ...]
    keywords: tuple[str, ...]
    written: tuple[str, ...]
    pointwise: bool
    composite: bool
    aliases: bool  # Returns a view, or changes only a tensor's shape.
    draws: bool  # Random numbers.


@cache
def describe_operator(func: Any) -> Operator:
    import torch

    arguments, name = func._schema.arguments, func.overloadpacket.__name__.removesuffix("_")
    parameters = tuple(a.name for a in arguments)
    undeclared = ("running_mean", "running_var") if name == "native_batch_norm" else ()
    return Operator(
        name,
        parameters,
        tuple(a.name for a in arguments if a.kwarg_only),
        tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write) + undeclared,
        torch.Tag.pointwise in func.tags,
        torch._C._dispatch_has_kernel(func.name())  # `dim` and the like, which a nested tensor calls, have none.
        and func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd)
        and not func.has_kernel_for_dispatch_key(torch.DispatchKey.CPU),
        func.is_view or torch.Tag.inplace_view in func.tags or func is torch.ops.aten._unsafe_view.default,
        torch.Tag.nondeterministic_seeded in func.tags and "dropout_p" not in parameters,
    )


def is_refusal_of_a_mode(error: Exception) -> bool:
    """Whether torch may have raised it only because a mode watches, as for `flex_attention` and `torch.cond`."""
    modules = {frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)}
    return any(name.startswith(("torch._higher_order_ops", "torch.nn.attention.flex")) for name in modules)


def without_compiler() -> AbstractContextManager[object]:
    """Makes `torch.compile` run its function as it is. It would otherwise compile the code of our modes too."""
    if dynamo := sys.modules.get("torch._dynamo"):
        return cast(AbstractContextManager[object], dynamo.config.patch(disable=True))
    return _with_variable("TORCHDYNAMO_DISABLE")  # To import it would take seconds.


@contextmanager
def _with_variable(name: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = "1"
    try:
        yield
    finally:
        os.environ.pop(name) if before is None else os.environ.update({name: before})


def dispatch_mode() -> Any:
    """The base class of a mode that sees each op below autograd."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Mode(TorchDispatchMode):  # type: ignore[no-untyped-call]
        @classmethod
        def _should_skip_dynamo(cls) -> bool:
            return False  # Otherwise torch imports its compiler, which takes seconds.

    return Mode
