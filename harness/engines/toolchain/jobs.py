"""What the worker process does for the `pypto` engine: compile the generated C++, and launch it on cards."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.core.finding import CaseError, Finding
from harness.core.platforms import SIM_PLATFORM_IDS
from harness.core.ranks import DistributedConfig
from harness.core.rings import RING_VARIABLES
from harness.core.source import Place
from harness.devices.discovery import Device
from harness.devices.serve import phase
from harness.devices.torch_device import LaunchTimes
from harness.engines.toolchain import installation
from harness.engines.toolchain.diagnostics import diagnosing
from harness.engines.toolchain.entry import ScalarArgument
from harness.engines.toolchain.installation import SIMULATOR_COMPILER, optional, target, used

if TYPE_CHECKING:
    import torch


def toolchain_config(config: DistributedConfig, cards: Sequence[int]) -> Any:
    """The toolchain's own DistributedConfig, for these cards."""
    module = import_module("pypto.ir.distributed_compiled_program")
    return module.DistributedConfig(**asdict(replace(config, device_ids=list(cards))))


def has_host_orchestrator(folder: Path) -> bool:
    return (folder / "distributed_meta.json").exists()


def chip_folders(folder: Path) -> list[Path]:
    """The build of each program that the host sends to a card."""
    return sorted(each.parent for each in folder.glob("next_levels/*/kernel_config.py"))


def _load_runtime() -> None:
    device_runner: Any = import_module("pypto.runtime.device_runner")
    device_runner._clean_git_revision = installation.revision


@dataclass(frozen=True)
class Assemble:
    """Compile the generated C++. The binaries stay in the folder, so the launch does not do this under its lease."""

    folder: Path
    platform: str
    place: Place

    def __call__(self, device: Device) -> bool:
        """Returns whether the launch will trust these binaries, which PyPTO shows by leaving a context file there."""
        phase("compile C++")
        if self.platform in SIM_PLATFORM_IDS and not shutil.which(SIMULATOR_COMPILER):
            problem = f"PyPTO's simulator compiles kernels with {SIMULATOR_COMPILER}, which is not on PATH"
            cure = "Install GCC 15 under that name, or use --engine embedded"
            raise CaseError([Finding("device.no-compiler", "error", problem, cure=cure)])
        with diagnosing(self.place):
            _load_runtime()
            used("assemble")(self.folder, self.platform)
        if (context_lock := optional("runtime._binary_cache", "binary_context_lock")) is None:
            return True
        with context_lock(self.folder):  # Another worker removes that file while it uses the build.
            return bool(optional("runtime._binary_cache", "binary_context_path")(self.folder).exists())


@dataclass(frozen=True)
class DeviceLaunch:
    folder: Path
    platform: str
    tensors: dict[str, torch.Tensor]
    outputs: Sequence[str]
    scalars: Sequence[ScalarArgument]
    rings: Mapping[str, Sequence[int]]  # The sizes that the case sets, by the field of `RunConfig`.
    settings: Mapping[str, Any]  # Other fields of that.

    def check(self, device: Device) -> dict[str, torch.Tensor]:
        config = self._load(device)
        compiled = used("compiled program").from_dir(self.folder)
        phase("run", clock="restart")
        compiled(*self._arguments(self.tensors), config=config)
        return {name: self.tensors[name] for name in self.outputs}

    def time(self, device: Device, *, rounds: int, warmup: int) -> LaunchTimes:
        config = self._load(device)
        compiled, arguments = used("compiled program").from_dir(self.folder), self._arguments(self.tensors)
        phase("run", clock="restart")
        stats = import_module("pypto.runtime").benchmark(
            compiled, arguments, rounds=rounds, warmup=warmup, config=config
        )
        on_device = any(stats.device_wall_us)  # All zero on a simulator.
        samples = stats.device_wall_us if on_device else stats.host_wall_us
        return LaunchTimes([sample / 1e6 for sample in samples], device, "device" if on_device else "host")

    def check_on_cards(self, first: Device, *, ranks: DistributedConfig, cards: Sequence[int]) -> dict[str, Any]:
        """For a program with a host orchestrator."""
        config, distributed = self._load(first), toolchain_config(ranks, cards)
        compiled = used("compiled host program").from_dir(
            self.folder, **target(self.platform), distributed_config=distributed
        )
        given: dict[str, Any] = self.tensors
        tensors = {name: tensor.clone().share_memory_() for name, tensor in given.items()}
        phase("run", clock="restart")
        compiled(*self._arguments(tensors, on_host=True), config=config)
        return {name: tensors[name].clone() for name in self.outputs}

    def _load(self, device: Device) -> Any:
        """Load the runtime, off the case's clock, and give PyPTO's `RunConfig` for this launch.

        Ring sizes go both ways. In August 2026 a one-shot launch read only the variables, and now none is read.
        """
        phase("load", clock="off")
        _load_runtime()
        config = used("config")(**target(self.platform), device_id=device.index, **self.settings)
        for field, sizes in self.rings.items():
            is_uniform = len(set(sizes)) == 1
            if not hasattr(config, field):
                problem = f"this version of PyPTO cannot be told {field}"
                raise CaseError([Finding("unsupported.toolchain-version", "error", problem)])
            setattr(config, field, sizes[0] if is_uniform else list(sizes))
            # The worker takes pytest's environment afresh before each job.
            os.environ[RING_VARIABLES[field]] = ",".join(map(str, sizes[:1] if is_uniform else sizes))
        return config

    def _arguments(self, tensors: Mapping[str, torch.Tensor], *, on_host: bool = False) -> list[Any]:
        """In the order of the entry's parameters. A host orchestrator takes a scalar as a tensor of no axes."""
        import torch

        arguments: list[Any] = list(tensors.values())
        for position, dtype, value in self.scalars:
            number = float(value) if dtype.is_float() else int(value)
            arguments.insert(position, torch.tensor(value, dtype=dtype.torch_dtype) if on_host else number)
        return arguments
