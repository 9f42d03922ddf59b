"""The worker's side of the native engine: call a function on guarded, poisoned buffers and see what it left."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch

from harness.devices import torch_device
from harness.devices.discovery import Device
from harness.devices.serve import phase

Fill = Literal["loud", "quiet"]

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Signalling NaNs, for poison and for guards. Arithmetic on one changes its bits, so `x += 0` counts as a write.
_NANS = {
    torch.float16: (0x7CA5, 0x7C5A),
    torch.bfloat16: (0x7FA5, 0x7F9A),
    torch.float32: (0x7FA5A5A5, 0x7F9A5A5A),
    torch.float64: (0x7FF5A5A5A5A5A5A5, 0x7FF2A5A5A5A5A5A5),
}
_MIN_GUARD, _MAX_GUARD = 64 << 10, 1 << 20  # In bytes, on each side: as large as the tensor, within these limits.
_ALIGNMENT = 512


def has_nan_poison(dtype: torch.dtype) -> bool:
    """If not, the poison is a value that a kernel might also write."""
    return dtype in _NANS


def _bits(dtype: torch.dtype, fill: Fill, *, guard: bool) -> int:
    if dtype in _NANS:
        return _NANS[dtype][guard] if fill == "loud" else int(torch.ones((), dtype=dtype).view(_carrier(dtype)))
    byte = (0x5A, 0x6B)[guard] if fill == "loud" else (0x25, 0x14)[guard]
    return int.from_bytes(bytes([byte]) * dtype.itemsize, "little")


def _carrier(dtype: torch.dtype) -> torch.dtype:
    return _INTEGERS[dtype.itemsize]


class GuardedBuffer:
    """`tensor` is what the kernel gets. It starts as `initial`, or as poison if that is None."""

    def __init__(
        self, shape: tuple[int, ...], dtype: torch.dtype, initial: torch.Tensor | None, device: torch.device
    ) -> None:
        self.dtype, self.initial = dtype, initial
        size = math.prod(shape)
        guard_bytes = min(max(size * dtype.itemsize, _MIN_GUARD), _MAX_GUARD) // _ALIGNMENT * _ALIGNMENT
        self._guard = guard = guard_bytes // dtype.itemsize
        # Held as integers: every device can fill and compare those, and they keep a NaN's bits.
        self._whole = torch.empty(size + 2 * guard, dtype=_carrier(dtype), device=device)
        self._body = self._whole[guard : guard + size].view(shape)
        self._before, self._after = self._whole[:guard], self._whole[guard + size :]
        self._poison = self._guard_bits = 0

    @property
    def tensor(self) -> torch.Tensor:
        return self._body.view(self.dtype)

    def reset(self, poison: Fill = "loud", guards: Fill = "loud") -> None:
        self._poison = _bits(self.dtype, poison, guard=False)
        self._guard_bits = _bits(self.dtype, guards, guard=True)
        self._before.fill_(self._guard_bits)
        self._after.fill_(self._guard_bits)
        if self.initial is None:
            self._body.fill_(self._poison)
        else:
            self._body.copy_(self.initial.view(self._body.dtype))

    def read(self) -> torch.Tensor:
        """A copy on the host."""
        return self._body.to("cpu", copy=True).view(self.dtype)

    def is_changed(self) -> bool:
        """Whether it no longer holds what it started with."""
        return self.initial is not None and not torch.equal(self._body.cpu(), self.initial.view(self._body.dtype))

    def still_poison(self, content: torch.Tensor) -> torch.Tensor:
        """Which elements of `content`, the result of `read`, hold the poison."""
        return content.view(self._body.dtype) == self._poison

    def stray_writes(self) -> list[tuple[int, int, int]]:
        """For each damaged band: how many elements changed, and the first and last, as flat indices of the tensor."""
        damage = []
        for band, origin in ((self._before, -self._guard), (self._after, self._body.numel())):
            changed = band != self._guard_bits
            if changed.any():
                places = changed.cpu().nonzero().flatten() + origin
                damage.append((len(places), int(places[0]), int(places[-1])))
        return damage


@dataclass(frozen=True)
class Argument:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    initial: torch.Tensor | None  # None: it starts as poison.
    is_output: bool


@dataclass
class LaunchResult:
    """Each field but the last is by argument name, and has no entry where there is nothing to say."""

    outputs: dict[str, torch.Tensor] = field(default_factory=dict)
    stray_writes: dict[str, list[tuple[int, int, int]]] = field(default_factory=dict)
    unwritten: dict[str, torch.Tensor] = field(default_factory=dict)
    from_poison: dict[str, torch.Tensor] = field(default_factory=dict)  # NaNs that came from an output's first content.
    from_guards: dict[str, torch.Tensor] = field(default_factory=dict)  # NaNs that came from a guard band.
    changed: list[str] = field(default_factory=list)  # The arguments other than outputs that it wrote.
    returned_tensor: bool = False


@dataclass(frozen=True)
class NativeLaunch:
    function: Callable[..., object]
    arguments: Sequence[Argument]
    scalars: Sequence[object]

    def check(self, device: Device) -> LaunchResult:
        try:
            return _Launcher(self, device).check()
        finally:
            torch_device.release_memory(device)

    def time(self, device: Device, *, rounds: int, warmup: int) -> torch_device.LaunchTimes:
        try:
            return _Launcher(self, device).time(rounds, warmup)
        finally:
            torch_device.release_memory(device)


class _Launcher:
    def __init__(self, launch: NativeLaunch, device: Device) -> None:
        self.launch, self.device = launch, device
        phase("open device", clock="off")
        place = torch_device.activate(device)
        torch_device.synchronize(device)
        phase("copy to device", clock="restart")
        self.buffers = {a.name: GuardedBuffer(a.shape, a.dtype, a.initial, place) for a in launch.arguments}
        self.outputs = {a.name: self.buffers[a.name] for a in launch.arguments if a.is_output}

    def _fill(self, poison: Fill = "loud", guards: Fill = "loud") -> list[object]:
        for buffer in self.buffers.values():
            buffer.reset(poison, guards)
        torch_device.synchronize(self.device)
        return [*(buffer.tensor for buffer in self.buffers.values()), *self.launch.scalars]

    def _call(self, name: str, arguments: Sequence[object]) -> tuple[object, dict[str, torch.Tensor]]:
        phase(name, clock="restart")
        returned = self.launch.function(*arguments)
        torch_device.synchronize(self.device)
        phase("copy from device", clock="restart")
        return returned, {name: buffer.read() for name, buffer in self.outputs.items()}

    def check(self) -> LaunchResult:
        """One launch, and up to two more with other poison if the first leaves a doubt.

        An integer that equals the poison may be a result, and a NaN may come from the poison, from a guard band or
        from the arithmetic. What changes with the poison alone, or with the guards alone, came from there.
        """
        returned, outputs = self._call("launch", self._fill())
        outcome = LaunchResult(outputs, returned_tensor=isinstance(returned, torch.Tensor | tuple | list))
        outcome.stray_writes = {name: found for name, each in self.buffers.items() if (found := each.stray_writes())}
        outcome.changed = [name for name, each in self.buffers.items() if name not in outputs and each.is_changed()]
        poisoned = {name: buffer for name, buffer in self.outputs.items() if buffer.initial is None}
        unwritten = _any({name: buffer.still_poison(outputs[name]) for name, buffer in poisoned.items()})
        nans = _any({name: output.isnan() for name, output in outputs.items() if has_nan_poison(output.dtype)})
        nans = _any({name: mask & ~unwritten[name] if name in unwritten else mask for name, mask in nans.items()})
        doubtful = [name for name in unwritten if not has_nan_poison(outputs[name].dtype)]
        if poisoned and (nans or doubtful):
            again = self._call("launch with other poison", self._fill(poison="quiet"))[1]
            for name in doubtful:
                unwritten[name] &= poisoned[name].still_poison(again[name])
            outcome.from_poison = _any({name: mask & ~again[name].isnan() for name, mask in nans.items()})
            nans = _any({name: mask & again[name].isnan() for name, mask in nans.items()})
        if nans:
            again = self._call("launch with other guards", self._fill(poison="quiet", guards="quiet"))[1]
            outcome.from_guards = _any({name: mask & ~again[name].isnan() for name, mask in nans.items()})
        outcome.unwritten = _any(unwritten)
        return outcome

    def time(self, rounds: int, warmup: int) -> torch_device.LaunchTimes:
        arguments, function = self._fill(), self.launch.function

        def restore() -> None:
            for buffer in self.outputs.values():
                buffer.reset()

        return torch_device.time_launches(
            lambda: function(*arguments), restore, self.device, rounds=rounds, warmup=warmup
        )


def _any(masks: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: mask for name, mask in masks.items() if mask.any()}
