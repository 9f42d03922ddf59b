"""A compiled program that has a host orchestrator, and is called directly."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.core.config import RunConfig
from harness.core.ranks import DistributedConfig, checked
from harness.ir.nodes import Expr, Program
from harness.ir.signals import Builtin
from harness.ir.types import ScalarType
from harness.ir.walk import chips, kernels, signals
from harness.language.hosts import is_host
from harness.language.source import ProgramSource, Source
from harness.standin.boundary import BadCall, entry_point
from harness.standin.compiled import CheckedProgram, CompiledProgram, ParamInfo
from harness.standin.device_tensor import DeviceTensor, StackedDeviceTensor
from harness.standin.distributed_worker import DistributedWorker

if TYPE_CHECKING:
    from harness.card.ranks.host import Session

META = "distributed_meta.json"


def runs_on_host(program: object) -> bool:
    program = program._source if isinstance(program, CheckedProgram) else program
    sources = program.functions.values() if isinstance(program, ProgramSource) else [program]
    return any(isinstance(each, Source) and is_host(each) for each in sources)


class DistributedCompiledProgram(CompiledProgram):
    def __init__(
        self,
        program: object,
        given: Mapping[str, Expr[Any]],
        config: RunConfig,
        folder: str | PathLike[str] | None = None,
    ) -> None:
        self._distributed_config = checked(config.distributed_config)
        super().__init__(program, given, config, folder)

    @classmethod
    @entry_point
    def from_dir(
        cls, output_dir: str | PathLike[str], *, distributed_config: DistributedConfig | None = None, **target: Any
    ) -> DistributedCompiledProgram:
        """The program as it was compiled. It runs on as many ranks as then, unless `distributed_config` says."""
        meta = Path(output_dir, META)
        if not meta.is_file():
            raise FileNotFoundError(f"{output_dir} holds no program with a host orchestrator, as it has no {META}")
        loaded: Any = super().from_dir(output_dir, **target)
        loaded._distributed_config = checked(distributed_config or DistributedConfig(**json.loads(meta.read_bytes())))
        return loaded  # type: ignore[no-any-return]

    def _write(self, folder: Path) -> Path:
        """Upstream has a folder for each program that the host dispatches, its own for the collectives included."""
        super()._write(folder)
        (folder / META).write_text(json.dumps(vars(self._distributed_config)))
        for name, listed in _dispatched(self._saved.program).items():
            (folder / "next_levels" / name).mkdir(parents=True, exist_ok=True)
            text = f'"""What the simulator runs for a dispatch of {name}. No code is generated for it."""\n\n'
            (folder / "next_levels" / name / "kernel_config.py").write_text(
                f"{text}KERNELS = {[{'name': each} for each in listed]!r}\n", encoding="utf-8"
            )
        return folder

    def _get_metadata(self) -> tuple[list[ParamInfo], list[int], list[None]]:
        infos, outputs, returned = super()._get_metadata()
        pairs = zip(infos, self._params, strict=True)
        return [info._replace(direction=param.declared or param.direction) for info, param in pairs], outputs, returned

    @entry_point
    def __call__(self, *args: Any, config: RunConfig | None = None) -> Any:
        if any(isinstance(each, DeviceTensor | StackedDeviceTensor) for each in args):
            raise BadCall(
                "a one-shot call cannot accept a DeviceTensor or a StackedDeviceTensor. Use "
                "`with compiled.prepare() as worker:`, allocate them on that worker, and call it"
            )
        return super().__call__(*args, config=config)

    def _launch(self, values: list[Any], config: RunConfig, allocated: list[int], session: Session | None) -> None:
        """The host takes a scalar as a tensor of one element. The outputs that the call allocated are cleared."""
        pairs = zip(self._params, values, strict=True)
        values = [
            value.item() if isinstance(param.var.type, ScalarType) and getattr(value, "numel", int)() == 1 else value
            for param, value in pairs
        ]
        config = replace(config, distributed_config=self._distributed_config)
        super()._launch(values, config, [], session)

    def prepare(
        self, config: RunConfig | None = None, *, extra_compiled: Sequence[CompiledProgram] = (), **options: Any
    ) -> DistributedWorker:
        """A worker that can run this program many times, and keep tensors on its cards. It takes the `options`."""
        __tracebackhide__ = True
        return DistributedWorker([self, *extra_compiled], config, **options)


def _dispatched(program: Program) -> dict[str, list[str]]:
    """The names of the kernels of each."""
    builtins = {each.name: [stmt.spelling] for stmt, each in signals(program.entry.body, Builtin)}
    return {chip.name: [kernel.name for kernel in kernels(chip)] for chip in chips(program)} | builtins


def execute_distributed(
    compiled: DistributedCompiledProgram, args: Sequence[Any], config: RunConfig | None = None
) -> None:
    __tracebackhide__ = True
    compiled(*args, config=config)


def execute_distributed_compiled(
    output_dir: str | PathLike[str],
    args: Sequence[Any],
    config: RunConfig | None = None,
    *,
    platform: str | None = None,
    distributed_config: DistributedConfig | None = None,
) -> Any:
    __tracebackhide__ = True
    compiled = DistributedCompiledProgram.from_dir(output_dir, platform=platform, distributed_config=distributed_config)
    return compiled(*args, config=config)
