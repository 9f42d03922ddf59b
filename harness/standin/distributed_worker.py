"""`DistributedWorker`: runs programs with a host orchestrator many times, and keeps data on its cards."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.core.config import RunConfig
from harness.core.finding import CaseError
from harness.ir.nodes import Apply, PythonFunction
from harness.ir.types import TensorType
from harness.ir.walk import walk
from harness.standin.boundary import BadCall, BadTensor, entry_point
from harness.standin.device_tensor import ACTIVE_WORKERS, DeviceAllocation, DeviceTensor, StackedDeviceTensor
from harness.standin.worker import RegistrationHandle, Worker

if TYPE_CHECKING:
    import torch


class DistributedRunHandle:
    """What `submit` gives. The simulator has run the program by then, so it only holds the outcome."""

    done = True

    def __init__(self, error: Exception | None) -> None:
        self._error = error

    def result(self, timeout: float | None = None) -> None:
        __tracebackhide__ = True
        error, self.seen = self._error, True
        if error:
            raise error

    wait = result
    seen = False


class ReadOnlyHostTensor(NamedTuple):
    """An entry of `inherited_host_tensors` that the cards may read and never write."""

    tensor: torch.Tensor


class DistributedWorker(Worker):
    __test__ = False

    @entry_point
    def __init__(
        self,
        compiled: Any,
        config: RunConfig | None = None,
        *,
        persistent: bool = False,
        reset_persistent_windows: bool | None = None,
        callbacks: Mapping[str, Callable[..., Any]] | None = None,
        sub_worker_overrides: Mapping[str, Callable[..., Any]] | None = None,
        inherited_host_tensors: Sequence[object] | None = None,
        startup_timeout_s: float | None = None,
    ) -> None:
        """`config` and `startup_timeout_s` matter only to how the real one starts."""
        super().__init__()
        self._programs: list[Any] = list(compiled) if isinstance(compiled, list | tuple) else [compiled]
        if not self._programs or not all(
            "_distributed_config" in getattr(each, "__dict__", ()) for each in self._programs
        ):
            raise BadTensor("a DistributedWorker takes one or more compiled programs that have a host orchestrator")
        first = self._programs[0]
        for other in self._programs:
            if (other.platform, other._distributed_config.device_ids) != (
                first.platform,
                first._distributed_config.device_ids,
            ):
                raise BadTensor("the programs of one DistributedWorker need the same platform and the same device_ids")
        if reset_persistent_windows and not persistent:
            raise BadTensor("reset_persistent_windows=True requires persistent=True")
        self._ranks = len(first._distributed_config.device_ids)
        self._keeps_windows = persistent and reset_persistent_windows is False
        self._windows: dict[Any, Any] = {}  # By program.
        self._callbacks = {**(sub_worker_overrides or {}), **(callbacks or {})}
        self._check_callbacks()
        self._stacks: dict[int, torch.Tensor] = {}  # The memory of each stacked tensor, by its first shard's address.
        self._submitted: list[DistributedRunHandle] = []
        self._closed = False
        self._read_only = [each.tensor for each in inherited_host_tensors or () if isinstance(each, ReadOnlyHostTensor)]

    @entry_point
    def copy_from(self, dst_host_ptr: int, src_dev_ptr: int, nbytes: int, *, worker_id: int = 0) -> None:
        if any(0 <= dst_host_ptr - each.data_ptr() < each.nbytes for each in self._read_only):
            raise BadTensor("copy_from cannot write into a ReadOnlyHostTensor")
        super().copy_from(dst_host_ptr, src_dev_ptr, nbytes, worker_id=worker_id)

    def _check_callbacks(self) -> None:
        stmts = (stmt for each in self._programs for stmt in walk(each._saved.program.entry.body))
        arguments = (argument for stmt in stmts if isinstance(stmt, Apply) for argument in stmt.arguments)
        workers = {each.name: each for each in arguments if isinstance(each, PythonFunction)}
        if unknown := sorted(self._callbacks.keys() - workers.keys()):
            raise BadTensor(f"the callbacks {unknown} are not sub-workers of any prepared program: {sorted(workers)}")
        if unbound := [name for name, each in workers.items() if each.function is None and name not in self._callbacks]:
            raise BadTensor(f"the sub-workers {unbound} have no body, so each needs a function in `callbacks`")

    def _require_card(self, action: str, worker_id: int = 0) -> None:
        if self._closed:
            raise RuntimeError(f"DistributedWorker.{action}() called after close()")
        if worker_id not in range(self._ranks):
            raise BadTensor(f"worker id {worker_id!r} is out of range [0, {self._ranks})")

    def _serves(self, config: RunConfig) -> bool:
        return True

    def _require_program(self, action: str, compiled: Any) -> None:
        self._require_card(action)
        if not any(compiled is each for each in self._programs):
            raise BadTensor(f"{action} needs a program that was registered when this worker was made")

    @entry_point
    def __call__(self, *args: Any, config: RunConfig | None = None) -> None:
        if len(self._programs) > 1:
            raise BadCall("worker(*args) is ambiguous when it has several programs: use worker.run(compiled, *args)")
        self.run(self._programs[0], *args, config=config)

    @entry_point
    def run(self, compiled: Any, *args: Any, config: RunConfig | None = None) -> None:
        from harness.card.ranks.host import Session

        self._require_program("run", compiled)
        names = compiled.param_names
        if len(args) != len(names):
            raise BadCall(f"{compiled.name}({', '.join(names)}) takes {len(names)} arguments here, not {len(args)}")
        pairs = zip(compiled._params, args, strict=True)
        tensors = {param.var.name: each for param, each in pairs if isinstance(param.var.type, TensorType)}
        resident = {name: cards for name, each in tensors.items() if (cards := self._cards_of(name, each))}
        values = [self._whole(each) if isinstance(each, StackedDeviceTensor) else each for each in args]
        session = Session(self._callbacks, resident, self._windows.get(compiled, {}))
        with ACTIVE_WORKERS.using((self,)):
            compiled._call(values, config, session)
        for whole in values:
            if isinstance(whole, _Whole):
                whole.put_back()
        if self._keeps_windows:
            self._windows[compiled] = session.left

    def _cards_of(self, name: str, argument: Any) -> list[int]:
        """Where each shard of a resident tensor lies. A host tensor must be one that a card's process could see."""
        if isinstance(argument, StackedDeviceTensor):
            return [card for shard in argument.shards for card in self._cards_of(name, shard)]
        if isinstance(argument, DeviceTensor):
            allocation = argument.allocation(name)
            cards = [card for (card, _), each in self._allocations.items() if each is allocation]
            if not cards:
                raise BadTensor(f"the DeviceTensor {name!r} is not a live allocation owned by this worker")
            return cards
        if hasattr(argument, "is_shared") and not argument.is_shared():
            raise BadCall(f"the argument {name!r} must be shared memory: call .share_memory_() on it before prepare()")
        return []

    def _whole(self, stacked: StackedDeviceTensor) -> _Whole:
        import torch

        memory = self._stacks.get(stacked.shards[0].data_ptr)
        parts = [shard.contents("a shard") for shard in stacked.shards]
        whole = None if memory is None or memory.nbytes != len(parts) * parts[0].nbytes else memory
        if whole is None or any(row.data_ptr() != part.data_ptr() for row, part in zip(whole, parts, strict=True)):
            return _Whole(stacked, torch.stack(parts), is_copy=True)
        return _Whole(stacked, whole.view(stacked.dtype).view(stacked.shape), is_copy=False)

    def submit(self, compiled: Any, *args: Any, config: RunConfig | None = None) -> DistributedRunHandle:
        """A fault of the program is raised by the handle's `result`, or if nobody asks, by `close`."""
        __tracebackhide__ = True
        try:
            self.run(compiled, *args, config=config)
        except CaseError as error:
            self._submitted.append(DistributedRunHandle(error))
            return self._submitted[-1]
        return DistributedRunHandle(None)

    @entry_point
    def register(self, compiled: Any) -> RegistrationHandle:
        self._require_program("register", compiled)
        return self._new_handle(compiled)

    @entry_point
    def alloc_stacked_tensor(
        self, host: torch.Tensor, *, worker_ids: Sequence[int] | None = None
    ) -> StackedDeviceTensor:
        """Shard `i` is `host[i]`, on the card `worker_ids[i]`."""
        import torch

        if not isinstance(host, torch.Tensor):
            raise BadCall(f"alloc_stacked_tensor takes a torch.Tensor, not a {type(host).__name__}")
        cards = list(range(len(host)) if worker_ids is None and host.dim() else worker_ids or ())
        if host.dim() < 2 or not len(cards) == len(set(cards)) == len(host):
            raise BadTensor(f"a stacked tensor needs two axes or more and a card for each shard: {host.shape}, {cards}")
        for card in cards:
            self._require_card("alloc_stacked_tensor", card)
        # The shards are rows of one block, so that a run need not put them together.
        memory = torch.empty(len(cards), math.prod(host.shape[1:]) * host.itemsize, dtype=torch.uint8)
        memory.view(host.dtype).view(host.shape).copy_(host)
        shards = []
        for card, row in zip(cards, memory, strict=True):
            shards.append(shard := self.alloc_tensor(host.shape[1:], host.dtype, worker_id=card))
            allocation = shard.allocation("a shard")
            allocation.bytes, allocation.undefined = row, None
        self._stacks[shards[0].data_ptr] = memory
        return StackedDeviceTensor(tuple(shards), tuple(host.shape), tuple(cards))

    @entry_point
    def free_stacked_tensor(self, stacked: StackedDeviceTensor) -> None:
        self._stacks.pop(stacked.shards[0].data_ptr, None)
        for shard, card in zip(stacked.shards, stacked.worker_ids, strict=True):
            self.free_tensor(shard, worker_id=card)

    @entry_point
    def copy_stacked_from(self, stacked: StackedDeviceTensor, host: torch.Tensor) -> None:
        if (tuple(host.shape), host.dtype, host.is_contiguous()) != (stacked.shape, stacked.dtype, True):
            raise BadTensor(f"the host tensor must be contiguous, of shape {stacked.shape} and dtype {stacked.dtype}")
        for part, shard, card in zip(host, stacked.shards, stacked.worker_ids, strict=True):
            self.copy_from(part.data_ptr(), shard.data_ptr, shard.nbytes, worker_id=card)

    def committed_device_memory(self, worker_id: int = 0) -> int:
        return sum(each.nbytes for (card, _), each in self._allocations.items() if card == worker_id)

    def release_inherited_host_tensor_refs(self) -> None:
        self._read_only = []

    def close(self) -> None:
        __tracebackhide__ = True
        self._release_all()
        unseen = [handle for handle in self._submitted if not handle.seen]
        self._closed, self._windows, self._stacks, self._submitted = True, {}, {}, []
        for handle in unseen:
            handle.result()

    def __enter__(self) -> DistributedWorker:
        return self

    def __exit__(self, *_: object) -> None:
        __tracebackhide__ = True
        self.close()


class _Whole(DeviceTensor):
    """A stacked tensor as one argument of a launch."""

    _stacked: StackedDeviceTensor
    _contents: torch.Tensor
    _is_copy: bool

    def __init__(self, stacked: StackedDeviceTensor, contents: torch.Tensor, is_copy: bool) -> None:
        super().__init__(stacked.shards[0].data_ptr, stacked.shape, stacked.dtype)
        vars(self).update(_stacked=stacked, _contents=contents, _is_copy=is_copy)

    def allocation(self, name: str) -> DeviceAllocation:
        return self._stacked.shards[0].allocation(name)

    def contents(self, name: str) -> torch.Tensor:
        return self._contents

    def undefined(self, name: str) -> torch.Tensor | None:
        import torch

        masks = [shard.undefined(name) for shard in self._stacked.shards]
        if all(mask is None for mask in masks):
            return None
        return torch.stack([torch.zeros(self.shape[1:], dtype=torch.bool) if mask is None else mask for mask in masks])

    def set_undefined(self, name: str, elements: torch.Tensor | None) -> None:
        for index, shard in enumerate(self._stacked.shards):
            shard.set_undefined(name, None if elements is None else elements[index])

    def put_back(self) -> None:
        for shard, part in zip(self._stacked.shards, self._contents, strict=True) if self._is_copy else ():
            shard.contents("a shard").copy_(part)


def _tensor_from_continuous(argument: torch.Tensor) -> torch.Tensor:
    """Upstream's name for turning a callback's argument into a torch tensor. Here it is one already."""
    return argument
