"""The `pypto` engine: the real compiler in this process, and the real runtime in the device worker.

Each program is also simulated, as no card reports a race or a read of undefined memory. The simulator's findings are
the case's, and the values that are compared are the real run's.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import torch

from harness.core.config import RunConfig
from harness.core.engine import Execution, Parameter, Purpose
from harness.core.finding import CaseError, Finding
from harness.core.inputs import same_bits
from harness.core.platforms import SIM_PLATFORM_IDS
from harness.core.ranks import checked, no_host_orchestrator, rank_count
from harness.core.rings import RING_VARIABLES, resolve_rings
from harness.core.source import Place
from harness.core.specs import ScalarSpec, TensorSpec
from harness.devices.discovery import Device
from harness.devices.pool import cards_for_ranks, lease, lease_together, pack, start_worker
from harness.devices.torch_device import LaunchTimes
from harness.engines.embedded import EmbeddedEngine, Simulation
from harness.engines.toolchain import builds, dumps, entry, jobs
from harness.engines.toolchain.counterparts import counterpart_of, simulating
from harness.engines.toolchain.diagnostics import diagnosing, name_runtime_fault
from harness.engines.toolchain.installation import LAUNCH_SETTINGS
from harness.ir.nodes import Apply, Program
from harness.ir.op import Trait
from harness.ir.walk import statements

T = TypeVar("T")

ASSEMBLE_TIMEOUT = 1800.0  # Seconds. `--case-timeout` limits the launch alone.
_COMPILES_AGAIN = (
    "PyPTO cannot tell the revision of simpler or pto-isa, so it compiles every case again at its launch. "
    "That holds the card, and counts against --case-timeout. Build simpler from a git checkout"
)
_NO_BARRIERS = (
    "PyPTO built this program, and our simulator alone ran it, as pl.system.syncall does nothing on PyPTO's simulator"
)


class PyptoEngine:
    def compile(
        self, program: object, tensors: Sequence[TensorSpec], scalars: Sequence[ScalarSpec], config: RunConfig
    ) -> RealBuild:
        count = rank_count(config.distributed_config)
        if not config.codegen_only:
            start_worker()
            if count > 1:
                cards_for_ranks(config, count)  # With too few, skip before the long compile.
        simulation, findings = None, list[Finding]()
        if config.simulate:
            with simulating(findings, entry.place_of(program)):
                simulation = EmbeddedEngine().compile(counterpart_of(program), tensors, scalars, config)
                findings += simulation.findings
        try:
            bound = entry.prepare(program, tensors, scalars)
            folder = _build(bound, config)
        except CaseError as error:  # An error of ours that did not stop the simulator may be the reason.
            raise CaseError([*findings, *error.findings], error.device) from None
        findings = list(dict.fromkeys([*findings, *bound.warnings, *resolve_rings(config).findings]))
        parameters = entry.parameters_of(bound.program, bound.entry, folder, tensors)
        return RealBuild(folder, tensors, bound.scalars, config, bound.entry.place, findings, parameters, simulation)


def _build(bound: entry.BoundProgram, config: RunConfig) -> Path:
    """Generate the program's C++ and compile that. Returns the folder of its entry."""
    place = bound.entry.place
    with diagnosing(place):
        folder = builds.folder_of_entry(builds.build(bound.program, config), bound.entry.name)
    on_host = jobs.has_host_orchestrator(folder)
    if (count := rank_count(config.distributed_config)) > 1 and not on_host:
        raise CaseError([no_host_orchestrator(count, *place)])
    if not config.codegen_only:
        if not (on_host or (folder / "kernel_config.py").exists()):
            problem = f"PyPTO has generated no orchestrator for {bound.entry.name!r}, so it cannot be launched"
            cure = "Call its kernels from a function with `type=pl.FunctionType.Orchestration`"
            raise CaseError([Finding("syntax.no-orchestrator", "error", problem, *place, cure=cure)])
        with lease(config, host=True) as held:
            reusable = [
                held.run(jobs.Assemble(each, config.platform, place), timeout=ASSEMBLE_TIMEOUT)
                for each in (jobs.chip_folders(folder) if on_host else [folder])
            ]
        if not all(reusable):  # A matter of the host and not of this case, so no finding.
            warnings.warn(_COMPILES_AGAIN, RuntimeWarning, stacklevel=1)
    return folder


@dataclass(frozen=True)
class RealBuild:
    folder: Path
    specs: Sequence[TensorSpec]
    scalars: Sequence[entry.ScalarArgument]
    config: RunConfig
    place: Place
    findings: Sequence[Finding]
    parameters: Mapping[str, Parameter]
    simulation: Simulation | None

    def execute(self, tensors: Mapping[str, torch.Tensor], purpose: Purpose = "test") -> Execution:
        """A fault that stops the simulator keeps the program from the card, which it might leave unusable."""
        simulated, findings = None, list[Finding]()
        ours_alone = (
            self.simulation and self.config.platform in SIM_PLATFORM_IDS and _has_barrier(self.simulation.program)
        )
        if self.simulation and (purpose == "test" or ours_alone):
            with simulating(findings, self.place):
                simulated = self.simulation.execute(tensors, purpose)
                findings += simulated.findings
        if simulated and ours_alone:
            simulated.notes.append(_NO_BARRIERS)
            return simulated
        try:
            after, where = self._launch_once(self._launch(tensors))
        except CaseError as error:
            raise CaseError([*findings, *error.findings], error.device) from None
        outputs = {spec.name: after[spec.name] for spec in self.specs if spec.is_output}
        changed = [name for name, x in after.items() if name not in outputs and not same_bits(x, tensors[name])]
        execution = Execution(outputs, where, findings, changed=changed, parameters=self.parameters)
        if simulated is None:
            return execution
        execution.undefined, execution.simulate = simulated.undefined, lambda: simulated
        execution.notes = simulated.notes
        if all(_is_like_simulated(name, output, simulated) for name, output in outputs.items()):
            execution.trace, execution.explainer = simulated.trace, simulated.explainer
        else:
            first_task = functools.cache(lambda: self._first_differing_task(tensors))
            execution.trace = lambda name, index: first_task()
        return execution

    def time_launches(self, tensors: Mapping[str, torch.Tensor], *, rounds: int, warmup: int) -> LaunchTimes:
        """Time the program under one lease, by the card's clock."""
        if jobs.has_host_orchestrator(self.folder):
            problem = "a program with a host orchestrator cannot be timed"
            raise CaseError([Finding("unsupported.timing-on-host", "error", problem)])
        job = functools.partial(self._launch(tensors).time, rounds=rounds, warmup=warmup)
        return self._run(job, launches=warmup + rounds)[0]

    def _first_differing_task(self, tensors: Mapping[str, torch.Tensor]) -> list[Finding]:
        def launch_with_dump() -> None:
            launch = self._launch(tensors)
            self._launch_once(replace(launch, settings={**launch.settings, "enable_dump_args": dumps.EVERY_TASK}))

        assert self.simulation
        return [dumps.first_differing_task(self.simulation, tensors, self.folder, launch_with_dump)]

    def _launch(self, tensors: Mapping[str, torch.Tensor]) -> jobs.DeviceLaunch:
        config, rings = self.config, resolve_rings(self.config)
        sizes = zip(RING_VARIABLES, (rings.task_window, rings.heap, rings.dep_pool), strict=True)
        return jobs.DeviceLaunch(
            self.folder,
            config.platform,
            {spec.name: tensors[spec.name] for spec in self.specs},
            [spec.name for spec in self.specs if spec.is_output or self._comes_back(spec.name)],
            self.scalars,
            {field: each for field, each in sizes if getattr(config, field)},
            {name: getattr(config, name) for name in LAUNCH_SETTINGS},
        )

    def _comes_back(self, name: str) -> bool:
        return name not in self.parameters or self.parameters[name].settled != "In"

    def _launch_once(self, launch: jobs.DeviceLaunch) -> tuple[dict[str, torch.Tensor], str]:
        """The tensors that came back, and what the program ran on."""
        config = self.config
        if jobs.has_host_orchestrator(self.folder):
            ranks = checked(config.distributed_config)
            with lease_together(config, len(ranks.device_ids)) as held:
                job = functools.partial(launch.check_on_cards, ranks=ranks, cards=[each.index for each in held.devices])
                try:
                    after = held.run(job, timeout=config.case_timeout, worker_key=("pypto host", config.platform))
                except CaseError as error:
                    raise self._placed(error) from None
            devices = list(held.devices)
        else:
            after, *devices = self._run(launch.check, launches=1)
        is_simulator = config.platform in SIM_PLATFORM_IDS
        return after, f"PyPTO's simulator {config.platform}" if is_simulator else ", ".join(map(str, devices))

    def _run(self, job: Callable[[Device], T], launches: int) -> tuple[T, Device]:
        config = self.config
        key = "pypto", config.platform, config.runtime  # A second runtime in one process can hang the card.
        with pack(job) as packed, lease(config) as held:
            try:
                return held.run(packed, timeout=config.case_timeout * launches, worker_key=key), held.device
            except CaseError as error:
                raise self._placed(error) from None

    def _placed(self, error: CaseError) -> CaseError:
        file, line = self.place  # The worker's stack holds no line of the user's.
        on_card = self.config.platform not in SIM_PLATFORM_IDS
        placed = (replace(name_runtime_fault(f, on_card), file=file, line=line) for f in error.findings)
        return CaseError(placed, error.device)


def _has_barrier(program: Program) -> bool:
    return any(isinstance(each, Apply) and each.op.has(Trait.JOINS_BLOCKS) for each in statements(program))


def _is_like_simulated(name: str, output: torch.Tensor, simulated: Execution) -> bool:
    ours = simulated.outputs[name]
    if same_bits(output, ours):
        return True
    if output.is_floating_point() and output.itemsize == 1:
        output, ours = output.view(torch.uint8), ours.view(torch.uint8)
    defined = (
        ~simulated.undefined[name].mask if name in simulated.undefined else torch.ones_like(ours, dtype=torch.bool)
    )
    precision = torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0.0
    return not dumps.far_apart(output[defined].double().numpy(), ours[defined].double().numpy(), precision).any()
