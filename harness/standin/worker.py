"""Upstream's workers, which keep simulated cards open for many launches: what all have, and `ChipWorker`."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from harness.core import accepted
from harness.core.config import RunConfig, overlay, session_config
from harness.standin.boundary import BadCall, BadTensor, deliver, entry_point, refusal
from harness.standin.compiled import CompiledProgram, settings
from harness.standin.device_tensor import ACTIVE_WORKERS, DeviceAllocation, DeviceTensor, checked_shape, worker_for

if TYPE_CHECKING:
    import torch


class Worker(ABC):
    """A worker owns memory on its cards, which `worker_id` counts from 0, and runs programs there."""

    def __init__(self) -> None:
        # Both by worker id and address. The second has upstream's name, which tests count.
        self._allocations: dict[tuple[int, int], DeviceAllocation] = {}
        self._owned_tensors: dict[tuple[int, int], DeviceTensor] = {}
        self._handles: list[RegistrationHandle] = []

    @abstractmethod
    def run(self, compiled: Any, *args: Any, config: RunConfig | None = None) -> Any:
        """As `compiled(*args, config=config)`, on this worker."""

    @abstractmethod
    def register(self, compiled: Any) -> RegistrationHandle:
        """Check that this worker can run `compiled`, and give a handle that does."""

    def _require_card(self, action: str, worker_id: int) -> None:  # noqa: B027 (a worker may always be ready)
        """Raise if the worker is closed, or has no such card."""

    def _load(self, compiled: Any) -> int:
        """Told of each program that runs on it. Returns the program's number on this worker."""
        return 0

    @entry_point
    def malloc(self, nbytes: int, *, worker_id: int = 0) -> int:
        from harness.card.machine import MAX_TENSOR_BYTES

        self._require_card("malloc", worker_id)
        _check_count(nbytes)
        if nbytes > MAX_TENSOR_BYTES:
            raise refusal(
                "unsupported.tensor-size", f"{nbytes} bytes is more than the simulator's {MAX_TENSOR_BYTES >> 30} GiB"
            )
        allocation = DeviceAllocation(nbytes, self)
        self._allocations[worker_id, allocation.base] = allocation
        return allocation.base

    @entry_point
    def free(self, ptr: int, *, worker_id: int = 0) -> None:
        self._allocation("free", ptr, worker_id).release()
        del self._allocations[worker_id, ptr]
        self._owned_tensors.pop((worker_id, ptr), None)

    @entry_point
    def copy_to(self, dst_dev_ptr: int, src_host_ptr: int, nbytes: int, *, worker_id: int = 0) -> None:
        self._copied("copy_to", dst_dev_ptr, src_host_ptr, nbytes, worker_id).upload(src_host_ptr, nbytes)

    @entry_point
    def copy_from(self, dst_host_ptr: int, src_dev_ptr: int, nbytes: int, *, worker_id: int = 0) -> None:
        allocation = self._copied("copy_from", src_dev_ptr, dst_host_ptr, nbytes, worker_id)
        findings = accepted.sift(filter(None, [allocation.unwritten(nbytes)]))
        deliver(findings, session_config())
        allocation.download(dst_host_ptr, nbytes, poison=bool(findings))

    @entry_point
    def alloc_tensor(
        self, shape: Sequence[int], dtype: torch.dtype, *, init: torch.Tensor | None = None, worker_id: int = 0
    ) -> DeviceTensor:
        """A tensor on the card, whose contents are undefined without `init`. Closing the worker frees it."""
        import torch

        extents = checked_shape(shape)
        if not isinstance(dtype, torch.dtype):
            raise BadCall(f"alloc_tensor takes a torch.dtype, not {dtype!r}")
        if init is not None and (tuple(init.shape), init.dtype) != (extents, dtype):
            given = f"shape={tuple(init.shape)} dtype={init.dtype}"
            raise BadTensor(f"init must have shape={extents} dtype={dtype}, not {given}")
        ptr = self.malloc(math.prod(extents) * dtype.itemsize, worker_id=worker_id)
        tensor = DeviceTensor(ptr, extents, dtype, buffer=self._allocations[worker_id, ptr])
        if init is not None:
            host = init.detach().cpu().contiguous()
            self.copy_to(ptr, host.data_ptr(), tensor.nbytes, worker_id=worker_id)
        self._owned_tensors[worker_id, ptr] = tensor
        return tensor

    @entry_point
    def free_tensor(self, t: DeviceTensor, *, worker_id: int = 0) -> None:
        """Freeing a tensor again does nothing."""
        holders = [card for card, ptr in self._owned_tensors if ptr == t.data_ptr]
        if holders and worker_id not in holders:
            raise BadTensor(f"this tensor was allocated with worker_id={holders[0]}, and is freed with {worker_id}")
        if holders:
            self.free(t.data_ptr, worker_id=worker_id)

    def _allocation(self, action: str, ptr: int, worker_id: int) -> DeviceAllocation:
        self._require_card(action, worker_id)
        if (worker_id, ptr) not in self._allocations:
            start = f"the allocation base that this worker's malloc gave for worker_id={worker_id}"
            raise BadTensor(f"{action} needs {start}, and not yet freed; {ptr!r} is none")
        return self._allocations[worker_id, ptr]

    def _copied(self, action: str, ptr: int, host_ptr: int, nbytes: int, worker_id: int) -> DeviceAllocation:
        allocation = self._allocation(action, ptr, worker_id)
        _check_count(nbytes)
        if nbytes > allocation.nbytes:
            raise refusal(
                "out-of-bounds.host-copy", f"{action} of {nbytes} bytes overruns an allocation of {allocation.nbytes}"
            )
        if type(host_ptr) is not int or host_ptr <= 0 or any(host_ptr == base for _, base in self._allocations):
            raise BadTensor(f"{action} needs a host address, such as tensor.data_ptr(), and {host_ptr!r} is none")
        return allocation

    def _new_handle(self, compiled: Any, cid: int = 0) -> RegistrationHandle:
        self._handles.append(RegistrationHandle(self, compiled, cid))
        return self._handles[-1]

    def _release_all(self) -> None:
        """Free every allocation and end every handle, for `close`."""
        for allocation in self._allocations.values():
            allocation.release()
        for handle in self._handles:
            handle.unregister()
        self._allocations, self._owned_tensors, self._handles = {}, {}, []


def _check_count(nbytes: object) -> None:
    if type(nbytes) is not int or nbytes <= 0:
        raise BadTensor(f"nbytes must be a positive int, not {nbytes!r}")


class RegistrationHandle:
    """One program on one worker. Call it as you would the program."""

    __test__ = False

    def __init__(self, worker: Worker, compiled: Any, cid: int) -> None:
        self._worker, self.compiled, self.cid, self.closed = worker, compiled, cid, False

    def __call__(self, *args: Any, config: RunConfig | None = None) -> Any:
        __tracebackhide__ = True
        if self.closed:
            raise RuntimeError("this handle has been unregistered, or its worker closed: register the program again")
        return self._worker.run(self.compiled, *args, config=config)

    def unregister(self) -> None:
        self.closed = True

    def __enter__(self) -> RegistrationHandle:
        return self

    def __exit__(self, *_: object) -> None:
        self.unregister()


_CHIP_LEVEL = 2


class ChipWorker(Worker):
    """Inside `with worker:` a program that is called for the same platform, device and runtime runs on it."""

    @entry_point
    def __init__(
        self,
        config: RunConfig | None = None,
        *,
        level: int = _CHIP_LEVEL,
        runtime: str | None = None,
        enable_sdma: bool = False,
        auto_init: bool | None = None,
    ) -> None:
        if level != _CHIP_LEVEL:
            raise BadTensor(f"ChipWorker only supports level=2, not {level}: several cards need a DistributedWorker")
        super().__init__()
        resolved = settings(config, RunConfig(runtime=runtime))
        self.level, self.platform, self.device_id = level, resolved.platform, resolved.device_id
        self.runtime = resolved.runtime
        self.initialized = auto_init is not False
        self._loaded: list[CompiledProgram] = []
        self._entered = ExitStack()

    def init(self) -> None:
        self.initialized = True

    def close(self) -> None:
        """Frees its memory and ends its handles. `init` opens it again."""
        self._release_all()
        self._loaded, self.initialized = [], False

    def __enter__(self) -> ChipWorker:
        if self.current(level=self.level, platform=self.platform, device_id=self.device_id, runtime=self.runtime):
            raise ValueError("a ChipWorker for this platform, device and runtime is already active: use that one")
        self.init()
        self._entered.enter_context(ACTIVE_WORKERS.using((*ACTIVE_WORKERS.get(), self)))
        return self

    def __exit__(self, *_: object) -> None:
        self._entered.close()
        self.close()

    @classmethod
    def current(
        cls, *, level: int, platform: str, device_id: int, runtime: str | None, require_sdma: bool = False
    ) -> Any:
        return worker_for(RunConfig(platform=platform, device_id=device_id, runtime=runtime))

    def _serves(self, config: RunConfig) -> bool:
        """Whether, while this worker is active, a program that is called with `config` runs on it."""
        return (config.platform, config.device_id, config.runtime) == (self.platform, self.device_id, self.runtime)

    def _require_card(self, action: str, worker_id: int) -> None:
        if not self.initialized:
            raise RuntimeError(f"ChipWorker.{action}() requires an initialized ChipWorker: use `with`, or call init()")
        if worker_id != 0:
            raise BadTensor(f"ChipWorker.{action}() only supports worker_id=0, not {worker_id}")

    # The runtime loads each distinct program once. It builds the task graph on the card, or else on the host.
    @property
    def aicpu_dlopen_count(self) -> int:
        return 0 if self.runtime == "host_build_graph" else len(self._loaded)

    @property
    def host_dlopen_count(self) -> int:
        return len(self._loaded) - self.aicpu_dlopen_count

    def _load(self, compiled: Any) -> int:
        if not any(each is compiled for each in self._loaded):
            self._loaded.append(compiled)
        return next(number for number, each in enumerate(self._loaded) if each is compiled)

    def _check_binding(self, action: str, compiled: object) -> None:
        self._require_card(action, 0)
        if not isinstance(compiled, CompiledProgram):
            raise BadCall(f"ChipWorker.{action}() takes a CompiledProgram, not {compiled!r}: compile it first")
        for name, its, ours in (
            ("platform", compiled.platform, self.platform),
            ("runtime", compiled.runtime_name, self.runtime),
        ):
            if its != ours:
                raise BadTensor(
                    f"the program is compiled for the {name} {its!r}, which does not match this worker's {ours!r}"
                )

    @entry_point
    def register(self, compiled: CompiledProgram) -> RegistrationHandle:
        self._check_binding("register", compiled)
        return self._new_handle(compiled, self._load(compiled))

    @entry_point
    def run(self, compiled: CompiledProgram, *args: Any, config: RunConfig | None = None) -> Any:
        self._check_binding("run", compiled)
        # The call's config cannot move it to another card.
        here = RunConfig(platform=self.platform, device_id=self.device_id, runtime=self.runtime)
        with ACTIVE_WORKERS.using((self,)):
            return compiled(*args, config=overlay(config, here) if isinstance(config, RunConfig) else config or here)
