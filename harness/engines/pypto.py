"""The `pypto` engine: the real compiler in this process, and the real runtime in the device worker."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core.blame import Place
from harness.core.config import RunConfig
from harness.core.dtypes import DataType
from harness.core.engine import Execution
from harness.core.finding import CaseError, Finding
from harness.core.platforms import SIM_PLATFORM_IDS
from harness.core.rings import RING_VARIABLES, resolve_rings
from harness.core.specs import ScalarSpec, TensorSpec
from harness.devices import lease, pack, start_worker
from harness.engines.toolchain import builds, entry, jobs
from harness.engines.toolchain.diagnostics import diagnosing, name_runtime_fault

if TYPE_CHECKING:
    import torch

ASSEMBLE_TIMEOUT = 1800.0  # Seconds. `--case-timeout` limits the launch alone.
_TRACES = ("enable_chip_swimlane", "enable_dump_args", "enable_pmu", "enable_dep_gen", "enable_scope_stats")


class PyptoEngine:
    name = "pypto"

    def compile(
        self, program: object, tensors: Sequence[TensorSpec], scalars: Sequence[ScalarSpec], config: RunConfig
    ) -> Build:
        if not config.codegen_only:
            start_worker()
        real = entry.to_program(program, tensors, scalars)
        function = entry.find_entry(real)
        place = entry.place_of(function or real)
        with diagnosing(place):
            dtypes = entry.match(function, tensors, scalars)
            folder = builds.build(real, config)
        if not config.codegen_only:
            with lease(config, host=True) as held:
                held.run(jobs.Assemble(folder, config.platform, place), timeout=ASSEMBLE_TIMEOUT)
        values = [(dtype, spec.value) for dtype, spec in zip(dtypes, scalars, strict=True)]
        return Build(folder, tensors, values, config, place, resolve_rings(config).findings)


@dataclass(frozen=True)
class Build:
    folder: Path
    specs: Sequence[TensorSpec]
    scalars: Sequence[tuple[DataType, int | float]]
    config: RunConfig
    place: Place
    findings: Sequence[Finding]
    roundings: None = None

    def execute(self, tensors: Mapping[str, torch.Tensor]) -> Execution:
        config = self.config
        launch = jobs.Launch(
            self.folder,
            config.platform,
            {spec.name: tensors[spec.name] for spec in self.specs},
            [spec.name for spec in self.specs if spec.is_output],
            self.scalars,
            _ring_variables(config),
            {name: getattr(config, name) for name in _TRACES},
            config.aicpu_thread_num,
        )
        with pack(launch) as job, lease(config) as held:
            try:
                # A second runtime in one process can hang the card.
                key = "pypto", config.platform, config.runtime
                outputs: dict[str, torch.Tensor] = held.run(job, timeout=config.case_timeout, worker_key=key)
            except CaseError as error:
                file, line = self.place  # The worker's stack holds no line of the user's.
                placed = (replace(name_runtime_fault(f), file=file, line=line) for f in error.findings)
                raise CaseError(placed, error.device) from None
        simulated = config.platform in SIM_PLATFORM_IDS
        return Execution(outputs, f"PyPTO's simulator {config.platform}" if simulated else str(held.device))


def _ring_variables(config: RunConfig) -> dict[str, str]:
    """The ring sizes that the case sets. A one-shot launch of PyPTO drops those of its own `RunConfig`."""
    rings = resolve_rings(config)
    resolved = zip(RING_VARIABLES.items(), (rings.task_window, rings.heap, rings.dep_pool), strict=True)
    return {
        variable: ",".join(map(str, sizes if len(set(sizes)) > 1 else sizes[:1]))
        for (key, variable), sizes in resolved
        if getattr(config, key)
    }
