"""The embedded engine: our front end, static checks and simulator, in this process."""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from harness import checks, passes
from harness.card import undefined
from harness.card.host import Resident, logical_shape, to_array, to_tensor
from harness.card.machine import MAX_TENSOR_BYTES
from harness.card.memory import View
from harness.card.undefined import Origins
from harness.card.values import Data
from harness.core.config import RunConfig, resolve_config
from harness.core.engine import Execution, Parameter, Pending, Purpose, Undefined
from harness.core.finding import CaseError, Finding
from harness.core.platforms import arch_of
from harness.core.ranks import no_host_orchestrator, rank_count
from harness.core.specs import ScalarSpec, TensorSpec
from harness.core.versions import version_of
from harness.debug.explainer import LaunchExplainer, at_rebindings
from harness.debug.rerun import Reruns
from harness.debug.statements import python_runners
from harness.engines.accepting import run_accepting, sift_checks
from harness.engines.background import in_background, is_worth_a_thread
from harness.engines.binding import Spec, bind, bind_constants, compiled_entry, declared_entry
from harness.engines.miscompiles import run_confirming
from harness.engines.widened import WideLaunch
from harness.ir.flow import flow_of
from harness.ir.nodes import Const, Expr, Point, Program, Return, Var
from harness.ir.types import ScalarType, TensorType
from harness.ir.walk import walk
from harness.language.entry import Front
from harness.language.missing import Missing
from harness.language.source import ProgramSource, Source
from harness.ops.deadline import Deadline, uncollected
from harness.ops.scalars import converter
from harness.sim.bypass import bypass_watchers
from harness.sim.listeners import Listener, attached
from harness.sim.run import Control, Executable, Finished, RunOptions

_PART_BYTES = 1 << 20


class EmbeddedEngine:
    def compile(
        self,
        program: object,
        tensors: Sequence[TensorSpec],
        scalars: Sequence[ScalarSpec],
        config: RunConfig,
        negated: Point | None = None,
        purpose: Purpose = "test",
    ) -> Simulation:
        if not isinstance(program, Source | ProgramSource):
            foreign = f"the embedded engine takes a @pl.program or a @pl.jit function, not {program!r}"
            raise CaseError(
                [Finding("unsupported.program", "error", str(program) if isinstance(program, Missing) else foreign)]
            )
        if isinstance(program, Source):
            program, scalars = bind_constants(program, scalars)
        front = Front(program)
        entry = declared_entry(front.entry)
        passed = sum(not each.is_scalar for each in entry.parameters) if front.returns_outputs else len(tensors)
        version = version_of(resolve_config(config).pypto_version)
        binding, results = bind(entry, tensors[:passed], scalars, version), list(tensors[passed:])
        specs = binding.specs
        given = {name: _value(spec) for name, spec in specs.items()}
        deadline = Deadline(config.case_timeout)
        with uncollected():
            built, findings = build(front, config, given, deadline, negated, purpose)
            if not _has_error(findings):
                findings += _left_over(built, results)
            if (ranks := rank_count(config.distributed_config)) > 1 and not built.on_host:
                findings.append(no_host_orchestrator(ranks, *built.entry.loc))
            findings += [*binding.warnings, *_too_large(specs.values())]
            if _has_error(findings):
                raise CaseError(findings)
            return Simulation(
                Executable(built, deadline), list(specs.values()), results, RunOptions(config=config), findings
            )


def build(
    front: Front,
    config: RunConfig,
    given: Mapping[str, Expr[Any]],
    deadline: Deadline,
    negated: Point | None = None,
    purpose: Purpose = "test",
) -> tuple[Program, list[Finding]]:
    """Read a program and check it. Cases, direct calls and scripts all come this way, and then make a `Simulation`."""
    chosen, arch = resolve_config(config), arch_of(config.platform)
    program, findings = front.build(arch, given, negated, chosen.pypto_version, chosen.runtime, deadline)
    for listener in attached() if purpose == "test" else ():
        listener.compiled(program)
    checked = checks.check(program, deadline, chosen.memory_planner)
    findings = [*findings, *(checked if _has_error(findings) else sift_checks(checked))]
    return program if _has_error(findings) else passes.prepare(program, findings), findings


def _has_error(findings: Sequence[Finding]) -> bool:
    return any(finding.stops for finding in findings)


def _value(spec: Spec) -> Expr[Any]:
    if isinstance(spec, ScalarSpec):
        return Const(ScalarType(spec.dtype), spec.value)
    return Var(TensorType(spec.dtype, logical_shape(tuple(map(int, spec.shape)), spec.dtype)))


def bind_arguments(program: Program, arguments: Sequence[Spec]) -> list[Finding]:
    """For a direct call, which has one argument for each parameter. Gives its findings, or raises `CaseError`."""
    tensors = [each for each in arguments if isinstance(each, TensorSpec)]
    scalars = [each for each in arguments if isinstance(each, ScalarSpec)]
    binding = bind(compiled_entry(program), tensors, scalars, version_of(program.version), "argument")
    return [*binding.warnings, *_too_large(arguments)]


def _fresh_results(program: Program) -> dict[int, Expr[Any]]:
    """The entry's returned values that are tensors other than its parameters, by position."""
    params = [param.var for param in program.entry.params]
    returns = [stmt.values for stmt in walk(program.entry.body) if isinstance(stmt, Return)]
    return {
        position: value
        for position, value in enumerate(returns[-1] if returns else ())
        if isinstance(value.type, TensorType) and not set(flow_of(program.entry).roots(value)) <= set(params)
    }


def _differ(first: Data, second: Data) -> bool:
    """In any bit. They are compared part by part, as the answer for all bytes at once would be as large as they are."""
    a, b = (each.reshape(-1).view(np.uint8) for each in (first, second))
    parts = (slice(start, start + _PART_BYTES) for start in range(0, max(len(a), len(b)), _PART_BYTES))
    return not all(np.array_equal(a[part], b[part]) for part in parts)


def _too_large(specs: Iterable[Spec]) -> Iterator[Finding]:
    for spec in specs:
        if isinstance(spec, TensorSpec) and math.prod(spec.shape) * max(spec.dtype.get_bit(), 8) > 8 * MAX_TENSOR_BYTES:
            message = f"{spec.name!r} is larger than {MAX_TENSOR_BYTES >> 30} GiB, which is the simulator's limit"
            yield Finding("unsupported.tensor-too-large", "error", message, *spec.place)


def _left_over(program: Program, results: list[TensorSpec]) -> Iterator[Finding]:
    for spec in results[len(_fresh_results(program)) :]:
        message = f"{program.entry.name!r} at {program.entry.loc} has no parameter left for the spec {spec.name!r}"
        yield Finding("signature.spec-left-over", "error", message, *spec.place)


@dataclass
class Simulation:
    """A program with the arguments of one case or one call."""

    executable: Executable
    specs: list[Spec]  # One for each parameter of the entry.
    results: list[TensorSpec]  # One for each tensor that it allocates and returns.
    options: RunOptions
    findings: Sequence[Finding]
    residents: Mapping[str, Resident] = field(default_factory=dict)  # By spec: the tensors that live on the card.

    @property
    def program(self) -> Program:
        return self.executable.program

    def _listeners(self) -> tuple[Listener, ...]:
        """Of the run that the user asked for."""
        return *attached(), *self.options.listeners, *python_runners(self.program), *bypass_watchers(self.program)

    def start(self, tensors: Mapping[str, torch.Tensor], purpose: Purpose) -> AbstractContextManager[Pending] | None:
        """A run that calls the user's Python or a listener stays in the caller's thread, and after the golden."""
        if not is_worth_a_thread(tensors) or self.program.on_host or self._listeners():
            return None
        return in_background(partial(self.execute, purpose=purpose), tensors)

    def execute(
        self, tensors: Mapping[str, torch.Tensor], purpose: Purpose = "test", control: Control | None = None
    ) -> Execution:
        arguments = [
            converter(param.var.type.dtype)(spec.value)
            if isinstance(spec, ScalarSpec)
            else self.residents.get(spec.name) or to_array(tensors[spec.name], param.var.type.dtype)
            for param, spec in zip(self.program.entry.params, self.specs, strict=True)
        ]
        if purpose == "test":
            self.options.session.calls.clear()
            options = replace(self.options, listeners=self._listeners())
        else:
            options = self.options.for_rerun(purpose=purpose, listeners=self.options.listeners)
        started = time.perf_counter()
        outcome = run_confirming(self.executable, arguments, replace(options, control=control))
        seconds = time.perf_counter() - started
        views: dict[str, View] = {}
        execution = Execution({}, f"embedded simulator of {self.program.arch}", outcome.findings)
        execution.notes = [each.problem for each in outcome.notes]
        for spec, view in self._outputs(outcome):
            views[spec.name] = view
            self._collect(execution, spec, view, tensors[spec.name], outcome.origins)
        execution.parameters, execution.changed = self._parameters(), self._changed(arguments, outcome)
        scalars = {index: spec.value for index, spec in enumerate(self.specs) if isinstance(spec, ScalarSpec)}
        execution.wide = WideLaunch(self.executable, arguments, scalars, options, seconds, self._outputs)
        explainer = self._explainer(arguments, seconds, views, execution.wide)
        execution.explainer, execution.trace = explainer, explainer.trace
        execution.replace_input = partial(self._replace_input, arguments)
        execution.repeats = partial(self._repeats, arguments, options, views)
        return execution

    def _repeats(self, arguments: list[Any], options: RunOptions, views: dict[str, View]) -> bool:
        try:
            again = run_accepting(self.executable, arguments, options.for_rerun())
        except CaseError:
            return False
        return not any(_differ(views[spec.name].data, view.data) for spec, view in self._outputs(again))

    def _replace_input(self, arguments: list[Any], name: str, copy: torch.Tensor) -> None:
        position = [spec.name for spec in self.specs].index(name)
        data = to_array(copy, self.program.entry.params[position].var.type.dtype)
        arguments[position] = replace(self.residents[name], data=data) if name in self.residents else data

    def _explainer(
        self, arguments: list[Any], seconds: float, views: dict[str, View], wide: WideLaunch
    ) -> LaunchExplainer:
        def launch(listener: Listener, limit: float) -> Finished:
            return run_accepting(self.executable, arguments, wide.options.for_rerun(limit, listeners=(listener,)))

        def outputs_of(outcome: Finished) -> dict[str, View]:
            return {spec.name: view for spec, view in self._outputs(outcome)}

        names = {spec.name: param.var.name for spec, param in zip(self.specs, self.program.entry.params, strict=True)}
        return LaunchExplainer(self.program, Reruns(launch, seconds), views, outputs_of, names, wide)

    def _outputs(self, outcome: Finished) -> list[tuple[TensorSpec, View]]:
        returned = [outcome.returned[position] for position in _fresh_results(self.program)] if self.results else []
        pairs = zip([*self.specs, *self.results], [*outcome.arguments, *returned], strict=False)
        return [(spec, view) for spec, view in pairs if isinstance(spec, TensorSpec) and spec.is_output]

    def _parameters(self) -> dict[str, Parameter]:
        return {
            spec.name: Parameter(
                (param.declared or param.direction).name,
                param.direction.name,
                param.loc,
                param.is_lost and spec.name not in self.residents,
            )
            for param, spec in zip(self.program.entry.params, self.specs, strict=True)
        }

    def _changed(self, arguments: Sequence[Any], outcome: Finished) -> list[str]:
        return [
            spec.name
            for param, spec, before, after in zip(
                self.program.entry.params, self.specs, arguments, outcome.arguments, strict=True
            )
            if isinstance(spec, TensorSpec) and not spec.is_output and param.var in self.program.written
            if _differ(before, after.data)
        ]

    def _collect(
        self, execution: Execution, spec: TensorSpec, view: View, before: torch.Tensor, table: Origins
    ) -> None:
        if view.buffer.history is None:
            execution.outputs[spec.name] = before
            return
        if view.data.shape != logical_shape(tuple(before.shape), spec.dtype) or view.data.itemsize != before.itemsize:
            returned = f"{list(view.shape)} of {view.data.dtype}"
            message = f"the spec {spec.name!r} is {_value(spec).type}, but the entry returns {returned}"
            raise CaseError([Finding("signature.returned-shape", "error", message, *spec.place)])
        execution.outputs[spec.name] = to_tensor(view.data, before.dtype)
        origins = view.origins()
        if origins is not None:
            if origins.shape != before.shape:  # The host packs FP4 in pairs.
                origins = origins.reshape(*before.shape, -1).max(-1)
            mask = torch.from_numpy(origins != 0)
            explain = partial(self._explain_undefined, table, spec.name, view.buffer.name, origins)
            execution.undefined[spec.name] = Undefined(mask, explain)

    def _explain_undefined(
        self, table: Origins, name: str, parameter: str, origins: Data, compared: torch.Tensor
    ) -> list[Finding]:
        found = undefined.explain(table, name, origins, compared.numpy())
        is_unwritten = any(each.kind == "unwritten" for each in found)
        return [*(at_rebindings(self.program, parameter, "unwritten.output-rebound") if is_unwritten else ()), *found]
