"""`--against REV`: runs each case on the kernels of a git revision too, and says where the two versions part."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness.case_run import CaseRun
from harness.core.finding import CaseError, Finding
from harness.core.inputs import preserving_generators
from harness.debug.against import Versions
from harness.debug.explainer import LaunchExplainer
from harness.debug.rerun import CutShort
from harness.debug.revision import NoKernel, Tree, check_out, find_commit
from harness.debug.suspects import SUSPECT
from harness.engines.embedded import EmbeddedEngine
from harness.language.source import ProgramSource, Source
from harness.report.facts import Facts, first_line
from harness.session.observer import Conclusion, Observer
from harness.session.options import Options
from harness.standin.boundary import on_findings

_SAME_BITS, _SAME_LOGIC = "the same values", "the same logic, rounded otherwise"
DIFFERENT = "other values"
_CALLED_DIRECTLY = "not compared, as it calls kernels directly"


def compare_versions(run: CaseRun, earlier: object, revision: str, earlier_file: Callable[[str], object]) -> str:
    """Runs the case's inputs through the program `earlier`, and adds findings if it differs. Gives the outcome."""
    assert run.inputs is not None and run.execution
    try:
        compiled = EmbeddedEngine().compile(earlier, run.tensors, run.scalars, run.config, purpose="rerun")
        before, present = compiled.execute(run.inputs, "rerun").explainer, run.execution.explainer
    except CaseError as error:
        raise NoKernel(f"the kernel of {revision} stops: {first_line(error.findings[0].problem)}") from None
    assert isinstance(before, LaunchExplainer) and isinstance(present, LaunchExplainer)
    versions, findings = Versions(present, before, revision, earlier_file), run.result.findings
    wrong = [each for each in findings if each.kind == "mismatch" and each.severity == "error"]
    if not (really := list(versions.differing(wide=False))):
        return _SAME_BITS
    in_logic = [each for each in versions.differing(wide=True) if each.errors.max() > 1e-6 or wrong]
    if not (in_logic or wrong):
        return _SAME_LOGIC
    failed = {each.values.get("output") for each in wrong}
    outputs = max(in_logic or really, key=lambda each: each.name in failed)
    found: list[Finding] = versions.changed_lines(outputs, wide=bool(in_logic))
    if outputs.name in failed:
        start = findings.index(wrong[0])
        findings[start:] = [*found, *(each for each in findings[start:] if each.code != SUSPECT)]
    else:
        findings.append(replace(found[0], severity="warning"))
    run.conclude()
    return DIFFERENT


class Against(Observer):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._revision = options["against"]
        try:
            self._root, self._commit = find_commit(options.root, self._revision)
        except ValueError as error:
            raise ValueError(f"--against: {error}") from None
        self._revision = self._commit[:9] if self._revision == self._commit else self._revision
        self._outcomes: list[str] = []  # Of the present test's cases.
        self._counts, self._listed = Counter[str](), list[str]()

    @contextmanager
    def watching(self) -> Iterator[None]:
        noting_calls = on_findings(lambda _: self._outcomes.append(_CALLED_DIRECTLY), all_threads=True)
        with TemporaryDirectory(prefix="pto-against-") as self._folder, noting_calls:
            yield

    @cached_property
    def _tree(self) -> Tree:
        return check_out(self._root, self._commit, Path(self._folder).resolve())

    def case_ended(self, run: CaseRun, progress: Callable[[str], None]) -> None:
        progress(f"against {self._revision}")
        try:
            if not (isinstance(run.program, Source | ProgramSource) and run.config.engine == "embedded"):
                raise NoKernel("only the embedded engine compares versions")
            if not run.execution:
                raise NoKernel("today's version does not run to its end")
            with preserving_generators():
                earlier = self._tree.program(run.program)
                outcome = compare_versions(run, earlier, f"revision {self._revision}", self._tree.path_of)
        except CaseError as error:
            outcome = f"not compared, as a version stops in FP64: {first_line(error.findings[0].problem)}"
        except (NoKernel, CutShort) as why:
            outcome = f"not compared, as {why}"
        self._outcomes.append(outcome)

    def take(self, test: str) -> Any:
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def merge(self, test: Facts, parts: Sequence[Any]) -> None:
        for each in (each for part in parts for each in part):
            if each in (_SAME_BITS, _SAME_LOGIC, DIFFERENT):
                self._counts[each] += 1
            if each not in (_SAME_BITS, _SAME_LOGIC):
                self._listed.append(f"{test.nodeid}: {each}")

    def finish(self, *, interrupted: bool, verbose: bool) -> Conclusion:
        counts = [f"{count} case{'s' * (count != 1)} with {words}" for words, count in sorted(self._counts.items())]
        total = f"against {self._revision} ({self._commit[:9]}): {'; '.join(counts) or 'no case was compared'}"
        return Conclusion("pto-harness against", [*sorted(set(self._listed)), total])
