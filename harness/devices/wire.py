"""Messages between pytest and the worker, and how users' callables travel in them.

A message is a nameless file in memory, passed by descriptor. The sender copies each large tensor into it once, the
receiver maps it, and nothing is left to clean up after either is killed.

Code of a test file goes by value, with the globals that it names as they are now: a second import would draw other
random numbers and miss what the test has patched. All other code goes by name and is imported in the worker.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.machinery
import importlib.util
import io
import marshal
import mmap
import operator
import os
import pickle
import pkgutil
import socket
import sys
import tempfile
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any

import cloudpickle  # type: ignore[import-untyped]

from harness.core.config import PRESENT_TEST
from harness.core.dtypes import raw_bytes
from harness.core.ranks import MAX_RANKS
from harness.core.source import is_users
from harness.core.torch_private import custom_op_modules, registered_name

if TYPE_CHECKING:
    import torch

_BIG = 1 << 20  # Smaller buffers are copied, as each mapping keeps a descriptor open while its tensors live.

Places = dict[str, tuple[str | None, list[str] | None]]  # A module's name: its file and, for a package, its folders.


def _dumps(value: object) -> tuple[bytes, list[pickle.PickleBuffer], Places]:
    """The pickle, the buffers that are so large that they were left out of it, and where its modules are."""
    try:
        return _Pickler(tests_by_value=True).pack(value)
    except Exception:  # A global of the test file cannot be pickled, so the worker has to import the file after all.
        return _Pickler(tests_by_value=False).pack(value)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, *, tests_by_value: bool) -> None:
        self._stream = io.BytesIO()
        buffers: list[pickle.PickleBuffer] = []

        def in_stream(buffer: pickle.PickleBuffer) -> bool:
            if memoryview(buffer).nbytes < _BIG:
                return True
            buffers.append(buffer)
            return False

        super().__init__(self._stream, protocol=5, buffer_callback=in_stream)
        self._buffers = buffers
        self._tests_by_value = tests_by_value
        self._modules: set[str] = set()
        self._cleanup = contextlib.ExitStack()

    def pack(self, value: object) -> tuple[bytes, list[pickle.PickleBuffer], Places]:
        with self._cleanup:
            self.dump(value)
        self.clear_memo()
        return self._stream.getvalue(), self._buffers, locate(self._modules)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType):
            self._meet(obj.__module__)
        elif isinstance(obj, types.ModuleType):
            self._meet(obj.__name__)
            if type(obj) is not types.ModuleType:  # Such as torch.ops, which cloudpickle refuses.
                return pkgutil.resolve_name, (obj.__name__,)
        elif isinstance(obj, types.CodeType):  # cloudpickle drops the file name, which stacks and Triton both need.
            return marshal.loads, (marshal.dumps(obj),)
        elif recipe := _tensor_recipe(obj) or _op_recipe(obj) or self._triton_recipe(obj):
            return recipe
        return super().reducer_override(obj)

    def _meet(self, name: str) -> None:
        if name in self._modules or name not in sys.modules:
            return
        self._modules.add(name)
        module = sys.modules[name]
        if self._tests_by_value and _is_test_file(module) and name not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            self._cleanup.callback(cloudpickle.unregister_pickle_by_value, module)

    def _triton_recipe(self, kernel: Any) -> Any:
        """A Triton kernel holds locks and loaded binaries. Fetched by name, it stays compiled between cases."""
        if not type(kernel).__module__.startswith("triton.") or not hasattr(kernel, "fn"):
            return None
        function = kernel
        while hasattr(function, "fn"):  # Under autotune, heuristics and jit lies the plain function.
            function = function.fn
        home = function.__module__
        if home in sys.modules and home != "__main__":
            for name, value in vars(sys.modules[home]).items():
                if value is kernel:
                    self._meet(home)
                    return pkgutil.resolve_name, (f"{home}:{name}",)
        if kernel.fn is function:
            return _jit, (function, list(getattr(kernel, "do_not_specialize", None) or ()))
        raise pickle.PicklingError(f"the tuned Triton kernel {function.__name__} must be defined at module level")


def _is_test_file(module: types.ModuleType) -> bool:
    rewritten = type(getattr(module, "__loader__", None)).__name__ == "AssertionRewritingHook"
    return rewritten and is_users(module.__file__ or "")


def _jit(function: Callable[..., object], do_not_specialize: list[object]) -> object:
    return importlib.import_module("triton").jit(function, do_not_specialize=do_not_specialize)


def _tensor_recipe(tensor: Any) -> Any:
    """Plain tensors go as raw buffers. torch's own pickling copies them several times, with their whole storage."""
    torch = sys.modules.get("torch")
    if torch is None or type(tensor) is not torch.Tensor or tensor.device.type != "cpu" or tensor.requires_grad:
        return None
    if tensor.layout != torch.strided or tensor.is_quantized or not tensor.numel() or not tensor.is_contiguous():
        return None
    flat: Any = raw_bytes(tensor.resolve_conj().resolve_neg())
    return _tensor, (pickle.PickleBuffer(flat.numpy()), tensor.dtype, tuple(tensor.shape))


def _tensor(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    import torch

    return torch.frombuffer(buffer, dtype=torch.uint8).view(dtype).view(shape)


def _op_recipe(op: Any) -> Any:
    name = registered_name(op)
    return (resolve_op, (name,)) if name else None


def resolve_op(name: str) -> Any:
    """The torch op `ns::op` or `ns::op.overload`. Raises AttributeError if nothing has defined it."""
    import torch

    return operator.attrgetter(name.replace("::", "."))(torch.ops)


@dataclass(frozen=True)
class OpSources:
    """What may have registered torch ops in the sending process. The worker loads these only once it misses an op."""

    libraries: tuple[str, ...]
    modules: tuple[str, ...]

    @classmethod
    def here(cls) -> OpSources:
        torch = sys.modules.get("torch")
        modules = [name for name in (*custom_op_modules(), PRESENT_TEST.get().module) if name and name in sys.modules]
        return cls(
            tuple(torch.ops.loaded_libraries) if torch else (),
            tuple(dict.fromkeys(name for name in modules if name.partition(".")[0] not in ("torch", "__main__"))),
        )

    def load(self) -> bool:
        """Whether anything was loaded that had not been."""
        import torch

        libraries = [path for path in self.libraries if path not in torch.ops.loaded_libraries]
        modules = [name for name in self.modules if name not in sys.modules]
        for path in libraries:
            torch.ops.load_library(path)  # type: ignore[no-untyped-call]
        for name in modules:
            try:
                importlib.import_module(name)
            except Exception as error:  # It may be another test's module. If not, the missing op fails the case.
                print(f"the worker could not import {name} to look for torch ops: {error!r}", file=sys.stderr)
        return bool(libraries or modules)


def locate(names: Iterable[str]) -> Places:
    """Where these modules and the packages above them were loaded from."""
    places: Places = {}
    for name in names:
        while name in sys.modules and name not in places and name != "__main__":
            attributes = vars(sys.modules[name])
            folders = attributes.get("__path__")
            places[name] = attributes.get("__file__"), None if folders is None else list(folders)
            name = name.rpartition(".")[0]
    return places


class PlaceFinder:
    """The last resort on `sys.meta_path`, for modules that were loaded by path, as `--import-mode=importlib` does."""

    def __init__(self) -> None:
        self.places: Places = {}

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        if name not in self.places:
            return None
        file, folders = self.places[name]
        if file:
            return importlib.util.spec_from_file_location(name, file, submodule_search_locations=folders)
        package = importlib.machinery.ModuleSpec(name, None, is_package=True)
        package.submodule_search_locations = folders or []
        return package


def nameless_file() -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("pto-harness"), "w+b")
    return tempfile.TemporaryFile()


class Message:
    """A value, packed. It can be sent, and opened, any number of times; each opening gives a private copy."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    @classmethod
    def pack(cls, value: object) -> Message:
        stream, buffers, places = _dumps(value)
        file, spans = nameless_file(), []
        for buffer in buffers:
            start = file.seek(-file.tell() % mmap.PAGESIZE, os.SEEK_CUR)
            spans.append((start, start + file.write(buffer.raw())))
        index = file.tell()
        file.write(pickle.dumps((stream, spans, places)) + index.to_bytes(8, "little"))
        file.flush()
        return cls(file)

    def open(self, places: dict[str, Any] | None = None) -> Any:
        """The value. `places` learns where its modules are before any of them is imported."""
        memory = memoryview(mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_COPY))
        stream, spans, found = pickle.loads(memory[int.from_bytes(memory[-8:], "little") : -8])
        if places is not None:
            places.update(found)
        return pickle.loads(stream, buffers=[memory[start:end] for start, end in spans])

    def __enter__(self) -> Message:
        return self

    def __exit__(self, *_: object) -> None:
        self.file.close()


def send(channel: socket.socket, value: object, descriptors: Sequence[int] = ()) -> None:
    with Message.pack(value) as message:
        socket.send_fds(channel, [b"."], [message.file.fileno(), *descriptors])


def receive(channel: socket.socket) -> tuple[Any, list[int]]:
    """The next value and the descriptors sent with it. Raises EOFError once the other side is gone."""
    try:
        mark, descriptors, _, _ = socket.recv_fds(channel, 1, 8 + MAX_RANKS)
    except ConnectionError:
        raise EOFError from None
    if not mark:
        raise EOFError
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    with Message(open(descriptors[0], "rb")) as message:
        return message.open(), descriptors[1:]
