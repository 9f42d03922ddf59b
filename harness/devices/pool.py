"""Leases: which device a case gets, when it may have it, and which devices are no longer trusted."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from harness.core.config import PRESENT_TEST
from harness.core.finding import CaseError, Finding
from harness.devices import torch_device
from harness.devices.discovery import HOST, Device, DeviceError, ask_driver, find_devices
from harness.devices.requirements import fits
from harness.devices.wire import Message
from harness.devices.worker import DeviceWorker

if TYPE_CHECKING:
    from harness.core.config import RunConfig

T = TypeVar("T")
Check = Callable[[Device], None]  # Raises unless the device is sound.

PROBE_TIMEOUT = 120.0
PROBE_PAUSES = (0.0, 1.0, 4.0)  # Before each try. A card needs some seconds to recover from a killed process.
RETRY_AFTER = 60.0  # When no device is left, those set aside this long ago get another probe.
_WAIT_FOR_HOME = 1.0  # Seconds to wait for the device that the worker has open. Moving costs a new process and context.
_POLL = 0.01


def pack(job: Callable[[Device], object]) -> Message:
    """Pack a job ahead of its lease, so that copying large tensors does not keep others from the device."""
    try:
        return Message.pack(job)
    except Exception as error:
        problem = f"the program cannot be sent to the worker process: {type(error).__name__}: {error}"
        cure = "Create such an object inside the callable, or at the top level of a module"
        raise CaseError([Finding("unsupported.not-picklable", "error", problem, cure=cure)]) from None


@dataclass(frozen=True)
class Lease:
    """The sole use of one device."""

    device: Device
    _pool: Pool
    _lock: int | None
    _check: Check | None

    def run(self, job: Callable[[Device], T] | Message, *, timeout: float | None, worker_key: object = None) -> T:
        """Call `job(device)` in the worker. Jobs with different keys never share a process. Raises CaseError."""
        self._pool.worker.bind(None if self.device.family == "cpu" else self.device, worker_key)
        return self._pool.run(job, [self], timeout)

    def replace_worker(self) -> None:
        """End the worker, after a job that ended well but may have damaged its process."""
        self._pool.worker.stop()


@dataclass(frozen=True)
class JointLease:
    """The sole use of several cards, by a job that starts a process of its own for each."""

    leases: Sequence[Lease]
    _pool: Pool

    @property
    def devices(self) -> list[Device]:
        return [each.device for each in self.leases]

    def run(self, job: Callable[[Device], T], *, timeout: float | None, worker_key: object) -> T:
        """Call `job` in a worker that has opened no card, as one that has cannot fork. Raises CaseError."""
        worker = self._pool.worker
        if worker.device is not None:
            worker.stop(gently=True)
        worker.bind(None, worker_key)
        return self._pool.run(job, self.leases, timeout)


class Pool:
    """This process's worker, and what it has learnt of the devices."""

    def __init__(self) -> None:
        self.worker = DeviceWorker()
        self.probed: set[Device] = set()
        self.set_aside: dict[Device, tuple[float, str]] = {}  # When, and why.
        self._turn = threading.RLock()
        self._held: Lease | None = None

    @contextlib.contextmanager
    def lease(self, devices: Sequence[Device], *, through_torch: bool) -> Iterator[Lease]:
        with self._turn:
            outer = self._held
            if outer is not None and outer.device in devices:  # Waiting for our own lock would never end.
                yield outer
                return
            with self._taking(devices, 1, torch_device.probe if through_torch else None) as (held,):
                self._held = held
                try:
                    yield held
                finally:
                    self._held = outer

    @contextlib.contextmanager
    def lease_together(self, devices: Sequence[Device], count: int) -> Iterator[JointLease]:
        with self._turn, self._taking(devices, count, None) as leases:
            yield JointLease(leases, self)

    @contextlib.contextmanager
    def _taking(self, devices: Sequence[Device], count: int, check: Check | None) -> Iterator[list[Lease]]:
        """Takes `count` devices or none, so that two runs never wait for each other with half of them each."""
        self.worker.start()
        began = time.monotonic()
        while True:
            wanted = self._in_order(self._usable(devices, count), count, time.monotonic() - began)
            with contextlib.ExitStack() as taken:
                leases = list(islice(self._free_now(wanted, check, taken), count))
                if len(leases) == count and all(map(self._passes_probe, leases)):
                    yield leases
                    return
            PRESENT_TEST.get().while_waiting()
            time.sleep(_POLL * (1 + os.getpid() % 7 / 7))  # Runs that collide do not try again in step.

    def _in_order(self, devices: list[Device], count: int, waited: float) -> list[Device]:
        """The devices to try now, the preferred first."""
        if count > 1:
            return sorted(devices, key=lambda device: device.index)
        home = [device for device in devices if device == self.worker.device]
        if home and waited < _WAIT_FOR_HOME:
            return home
        # Only a hint, which spreads xdist's workers at the start. The locks decide.
        first = int(re.sub(r"\D", "", os.environ.get("PYTEST_XDIST_WORKER", "")) or 0) % len(devices)
        return [*home, *devices[first:], *devices[:first]]

    def _free_now(self, devices: Sequence[Device], check: Check | None, taken: contextlib.ExitStack) -> Iterator[Lease]:
        for device in devices:
            if self._held and self._held.device == device:
                yield self._held
            elif device.lock_name is None:
                yield Lease(device, self, None, check)
            elif (lock := try_lock(device.lock_name)) is not None:
                taken.callback(unlock, lock)
                yield Lease(device, self, lock, check)

    def run(self, job: Callable[[Device], T] | Message, leases: Sequence[Lease], timeout: float | None) -> T:
        devices, held = [each.device for each in leases], [each._lock for each in leases if each._lock is not None]
        with contextlib.nullcontext(job) if isinstance(job, Message) else pack(job) as message:
            try:
                result: T = self.worker.run(message, devices[0], timeout, leases[0]._check, held)
            except CaseError as error:
                error.device = ", ".join(map(str, devices))
                if len(devices) > 1 or any(each.kind in ("crash", "timeout", "device") for each in error.findings):
                    self.probed.difference_update(devices)
                raise
        return result

    def end_run(self) -> None:
        """Let go of the devices. Another run in this process starts with a clean worker, and probes afresh."""
        self.worker.stop(gently=True)
        self.probed.clear()
        self.set_aside.clear()

    def _usable(self, devices: Sequence[Device], needed: int) -> list[Device]:
        usable = [device for device in devices if device not in self.set_aside]
        failed = [device for device in devices if device in self.set_aside]
        if len(usable) < needed:
            usable += [device for device in failed if time.monotonic() - self.set_aside[device][0] > RETRY_AFTER]
        if len(usable) < needed:
            too_few = f"the case needs {needed} devices, and only {len(usable)} pass their probe"
            reasons = [f"{device}: {self.set_aside[device][1]}" for device in failed]
            raise DeviceError("\n".join([too_few if usable else "every device has failed its probe", *reasons]))
        return usable

    def _passes_probe(self, held: Lease) -> bool:
        """A device is probed before this process first uses it, and again after each fault on it."""
        device = held.device
        if device.family == "cpu" or device in self.probed:
            return True
        for pause in PROBE_PAUSES:
            time.sleep(pause)
            try:
                if held._check:
                    held.run(held._check, timeout=PROBE_TIMEOUT)
                else:
                    ask_driver("probe-ascend", str(device.index))
            except CaseError as error:
                reason = str(error)
            else:
                self.probed.add(device)
                self.set_aside.pop(device, None)
                return True
        self.set_aside[device] = time.monotonic(), reason
        return False


POOL = Pool()
atexit.register(POOL.worker.close)


def start_worker() -> None:
    """Let the worker start in the background, while this process compiles and computes the golden."""
    POOL.worker.prepare()


def lease(config: RunConfig, *, host: bool = False) -> contextlib.AbstractContextManager[Lease]:
    """Wait for a free, sound device of `config`. With `host`, take none: the worker alone. Raises CaseError."""
    if host:
        return POOL.lease([HOST], through_torch=False)
    ids = config.device_ids or ((config.device_id,) if config.device_id else None)
    devices = find_devices(config.platform, ids)
    fitting = [device for device in devices if fits(device.arch, PRESENT_TEST.get().archs)]
    # A marker that no device fits has skipped the test already, unless this case names another platform.
    return POOL.lease(fitting or devices, through_torch=config.platform in ("cuda", "npu"))


def cards_for_ranks(config: RunConfig, ranks: int) -> list[Device]:
    """The cards that a case of several ranks may take. With too few the test is skipped. Raises CaseError."""
    devices = find_devices(config.platform, config.device_ids)
    if devices == [HOST]:  # PyPTO's own simulator makes up as many cards as it is asked for.
        return [replace(HOST, index=index) for index in range(ranks)]
    if len(devices) < ranks:
        source = "--device names" if config.device_ids else "this host has"
        reason = f"the case needs {ranks} cards, and {source} {len(devices)}"
        PRESENT_TEST.get().skip(reason)
        raise DeviceError(reason)
    return devices


def lease_together(config: RunConfig, ranks: int) -> contextlib.AbstractContextManager[JointLease]:
    """Wait until there is a free, sound card for every rank. Raises CaseError."""
    return POOL.lease_together(cards_for_ranks(config, ranks), ranks)


# Each device has one lock file, shared by every process and user of the host. The kernel frees it when its holder dies.


def lock_folder() -> Path:
    """The folder of the lock files. It is not under TMPDIR, which differs between users and between CI jobs."""
    return Path(os.environ.get("PTO_HARNESS_LOCK_DIR") or "/tmp/pto-harness-locks")


def try_lock(name: str) -> int | None:
    """A descriptor that holds the lock until `unlock`, or None if somebody else has it."""
    path = lock_folder() / f"{name}.lock"
    try:
        descriptor = _open(path)
    except OSError as error:
        raise DeviceError(
            f"cannot open the device lock {path}: {error.strerror}. "
            "Set PTO_HARNESS_LOCK_DIR to one folder that all users of the devices can write to"
        ) from None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing is not enough: a worker may have a copy of the descriptor.
    os.close(descriptor)


def _open(path: Path) -> int:
    """Lock files are empty, opened for reading, and never removed: removal would let two holders lock two files."""
    with contextlib.suppress(FileExistsError):
        path.parent.mkdir(parents=True)
        path.parent.chmod(0o1777)
    # In a sticky folder Linux refuses a plain O_CREAT on another user's file, so create and open are two steps.
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_EXCL, 0o444)
    except FileExistsError:
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    os.fchmod(descriptor, 0o444)  # Whatever the umask.
    return descriptor
