"""Takes one case through its phases: compile, inputs, golden, execute, compare."""

from __future__ import annotations

import inspect
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from harness import engines
from harness.case_run import CaseRun
from harness.core import accepted
from harness.core.case import PTOTestCase, RunResult, golden_of
from harness.core.config import Inherited, RunConfig, adopt, overlay, resolve_config, using_config
from harness.core.engine import Pending, Purpose, Startable
from harness.core.finding import CaseError, Finding, blaming
from harness.core.platforms import ALL_PLATFORM_IDS, NATIVE_PLATFORM_IDS, platform_for
from harness.core.source import definition_place
from harness.core.specs import ScalarSpec, TensorSpec, check_specs
from harness.debug.postmortem import quits_debugger

if TYPE_CHECKING:
    import torch

    from harness.verdict import Reference

Spec = TypeVar("Spec", TensorSpec, ScalarSpec)


class TestRunner:
    """Runs cases. A case's own settings beat `config`, which beats those of the present test."""

    __test__ = False

    def __init__(self, config: RunConfig | None = None) -> None:
        self.config = config or RunConfig()

    def run(self, test_case: PTOTestCase) -> RunResult:
        """Never raises: whatever goes wrong is a finding of the result."""
        return self.run_case(test_case).result

    def run_case(self, case: PTOTestCase, offered: Sequence[str] = ()) -> CaseRun:
        """As `run`, but keeps what each phase made. `offered` are the platforms to choose from, if not just ours."""
        run = CaseRun(case, resolve_config(), RunResult(False, type(case).__name__))
        self._attempt(run, lambda: self._take_through_phases(run, offered))
        if not run.verdict:
            return run
        from harness.hard_inputs import magnified

        return magnified(TestRunner().rerun, run, partial(self.phase_started, run))

    def rerun(self, earlier: CaseRun, inputs: dict[str, torch.Tensor]) -> CaseRun:
        """A case that has been run, on other inputs. It stops if the golden is no longer finite where it was."""
        run = CaseRun(earlier.case, earlier.config, RunResult(False, earlier.result.test_name), inputs=inputs)
        run.program, run.compiled = earlier.program, earlier.compiled
        run.tensors, run.scalars = earlier.tensors, earlier.scalars
        return self._attempt(run, lambda: self._execute_and_compare(run, "rerun", earlier.reference))

    def _attempt(self, run: CaseRun, phases: Callable[[], None]) -> CaseRun:
        from harness.core.inputs import preserving_generators

        started = time.perf_counter()
        try:
            with preserving_generators():
                phases()
        except CaseError as error:
            run.result.findings += error.findings
            run.failed_on = error.device
        except Exception as error:
            if quits_debugger(error):
                raise
            message = f"pto-harness itself failed; please report this.\n{traceback.format_exc()}"
            run.result.findings.append(Finding("crash.internal", "error", f"{type(error).__name__} inside {message}"))
        else:
            run.finished = True
        _leave_out_accepted(run)
        run.conclude()
        run.result.execution_time = time.perf_counter() - started
        return run

    def phase_started(self, run: CaseRun, phase: str) -> None:
        """Called before each phase, for a subclass that shows progress."""

    def make_inputs(self, run: CaseRun) -> dict[str, torch.Tensor]:
        """A subclass may supply saved ones instead."""
        from harness.core.inputs import make_inputs

        return make_inputs(run.tensors, *_seed_key(run), report=run.result.findings.append)

    def make_reference(self, run: CaseRun, golden: Callable[..., object]) -> Reference:
        """Runs the golden. A subclass may supply a saved result instead."""
        from harness.verdict import run_golden

        return run_golden(golden, run.inputs or {}, run.tensors)

    @contextmanager
    def _phase(self, run: CaseRun, name: str) -> Iterator[None]:
        self.phase_started(run, name)
        started = time.perf_counter()
        try:
            with using_config(run.config):
                yield
        finally:
            run.result.timings[name] = time.perf_counter() - started

    def _take_through_phases(self, run: CaseRun, offered: Sequence[str]) -> None:
        pinned = _configure(run, self.config)
        with self._phase(run, "compile"):
            _read_case(run)
            _place(run, [run.config.platform] if pinned or not offered else offered, pinned)
            run.compiled = engines.load(run.config.engine).compile(run.program, run.tensors, run.scalars, run.config)
            run.result.findings += run.compiled.findings
            run.result.work_dir = getattr(run.compiled, "folder", None)
        if run.config.codegen_only:
            return
        with self._phase(run, "inputs"):
            run.inputs = self.make_inputs(run)
        self._execute_and_compare(run, "test")

    def _execute_and_compare(self, run: CaseRun, purpose: Purpose, earlier: Reference | None = None) -> None:
        compiled, inputs = run.compiled, run.inputs
        assert compiled is not None and inputs is not None
        started = compiled.start(inputs, purpose) if isinstance(compiled, Startable) else None
        with using_config(run.config), started or nullcontext(lambda _: compiled.execute(inputs, purpose)) as pending:
            self._compare_with_golden(run, pending, earlier)

    def _compare_with_golden(self, run: CaseRun, pending: Pending, earlier: Reference | None) -> None:
        from harness.verdict import judge, stale_outputs, uncompared_writes

        findings, timings = run.result.findings, run.result.timings
        assert run.compiled is not None and run.inputs is not None
        with self._phase(run, "golden"):
            run.reference = self.make_reference(run, golden_of(run.case))
            for name, before in earlier.expected.items() if earlier else ():
                if (before.double().isfinite() & ~run.reference.expected[name].double().isfinite()).any():
                    raise CaseError([Finding("golden.not-finite", "error", f"the golden's {name!r} is not finite")])
        with self._phase(run, "execute"):
            run.execution = pending(run.reference.replay_ahead)
            findings += run.execution.findings
            if explainer := run.execution.explainer:
                explainer.golden = lambda reference=run.reference: reference
        with self._phase(run, "compare"):
            run.verdict = judge(run.reference, run.execution, rtol=run.config.rtol, atol=run.config.atol)
            judged = _suspects_first(run.verdict.findings)
            findings += map(explainer.with_suspect, judged) if explainer and run.config.strict_findings else judged
            findings += uncompared_writes(run.tensors, run.reference, run.execution)
            again = partial(run.compiled.execute, purpose="rerun")
            findings += stale_outputs(run.tensors, run.inputs, run.verdict.selected, run.execution, again)
        result, verdict = run.result, run.verdict
        result.left_out, result.sharpness = verdict.left_out, verdict.sharpness
        result.notes = [*verdict.notes, *run.execution.notes]
        if run.verdict.tolerance_time:
            timings["tolerance"] = run.verdict.tolerance_time
            timings["compare"] = timings.pop("compare") - run.verdict.tolerance_time


def _suspects_first(findings: list[Finding]) -> list[Finding]:
    """The suspect lines go before the first mismatch, so that a report starts with them."""
    suspects = [each for each in findings if each.code == "mismatch.suspect"]
    rest = [each for each in findings if each.code != "mismatch.suspect"]
    start = next((position for position, each in enumerate(rest) if each.kind == "mismatch"), 0)
    return [*rest[:start], *suspects, *rest[start:]]


def _leave_out_accepted(run: CaseRun) -> None:
    """The engine has dropped the accepted errors that it could go on from. One that is left here spoilt the result."""
    try:
        if run.verdict:
            accepted.ran(spec.place for spec in run.tensors)
        run.result.findings = accepted.left_to_report(run.result.findings, run.config.strict_findings)
    except CaseError as malformed:
        run.result.findings = list(dict.fromkeys([*malformed.findings, *run.result.findings]))


def _seed_key(run: CaseRun) -> tuple[object, ...]:
    return run.config.seed, type(run.case).__qualname__, run.case._case_name, run.result.test_name


def _configure(run: CaseRun, shared: RunConfig) -> bool:
    """Fold the case's settings into `run.config`. Returns whether the case insists on a platform."""
    case = run.case
    if not isinstance(case, PTOTestCase):
        given = f"the class {case.__name__}" if isinstance(case, type) else f"a {type(case).__name__}"
        raise CaseError(
            [Finding("signature.not-a-case", "error", f"run() takes an instance of a PTOTestCase, not {given}")]
        )
    with blaming("signature.settings", "reading the case's settings", definition_place(case.define_tensors)):
        run.result.test_name = str(case.get_name())
        if not isinstance(config := adopt(case.config), RunConfig):
            raise TypeError(f"the case's `config` must be a RunConfig, not a {type(case.config).__name__}")
        getters = RunConfig(
            platform=case.get_platform() or RunConfig.platform,
            strategy=case.get_strategy(),
            memory_planner=case.get_memory_planner(),
            enable_pypto_l0c_double_buffer=case.get_enable_pypto_l0c_double_buffer(),
            enable_buffer_ir=case.get_enable_buffer_ir(),
        )
        own = overlay(config, getters)
        pinned = not isinstance(own.platform, Inherited)
        run.config = resolve_config(shared, own)
        # Ascend910B is also what a case says when it does not care, so only Ascend950 is a request.
        if not pinned and case.get_backend_type().name == "Ascend950" and run.config.platform in ALL_PLATFORM_IDS:
            run.config, pinned = replace(run.config, platform=run.config.platform.replace("a2a3", "a5")), True
    return pinned


def _read_case(run: CaseRun) -> None:
    from harness.core.inputs import seed_generators

    case = run.case
    seed_generators(*_seed_key(run))  # `define_tensors` may draw its tensors itself.
    run.tensors = [spec.resolved() for spec in _read_specs(case, "tensor_specs", case.define_tensors, TensorSpec)]
    run.scalars = _read_specs(case, "scalar_specs", case.define_scalars, ScalarSpec)
    check_specs(run.tensors, run.scalars)
    with blaming("syntax.get-program", "get_program", definition_place(case.get_program)):
        run.program = case.get_program()


def _read_specs(case: PTOTestCase, attribute: str, method: Callable[[], object], kind: type[Spec]) -> list[Spec]:
    place = definition_place(method)
    with blaming("signature.specs", method.__name__, place):
        specs = getattr(case, attribute)
    if not isinstance(specs, list | tuple) or not all(isinstance(spec, kind) for spec in specs):
        message = f"{method.__name__} must return a list of {kind.__name__}"
        raise CaseError([Finding("signature.specs", "error", message, *place)])
    return list(specs)


def _place(run: CaseRun, offered: Sequence[str], pinned: bool) -> None:
    """Choose the platform and the engine that take this kind of program."""
    place = definition_place(run.case.get_program)
    native = not engines.is_pypto_program(run.program)
    if native and (inspect.isclass(run.program) or not callable(run.program)):
        given = "a class without @pl.program" if inspect.isclass(run.program) else type(run.program).__name__
        message = f"get_program must return a @pl.program, a @pl.jit function or a native callable, not {given}"
        raise CaseError([Finding("signature.not-a-program", "error", message, *place)])
    platform = platform_for(native, offered)
    if platform is None or (pinned and platform not in offered):
        kind, takers = ("a native callable", NATIVE_PLATFORM_IDS) if native else ("a PyPTO program", ALL_PLATFORM_IDS)
        message = f"{kind} runs on {', '.join(takers)}, not on {', '.join(offered)}"
        run.misplaced = None if pinned else message
        raise CaseError([Finding("unsupported.platform", "error", message, *place)])
    if platform != run.config.platform:
        run.config = replace(run.config, platform=platform)
    try:
        run.config.engine = engines.choose_engine(run.config.engine, platform)
    except engines.NoEngine as error:
        raise CaseError([Finding("device.no-engine", "error", str(error))]) from None
