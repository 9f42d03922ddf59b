"""Reports a known miscompile only if it changes the results of the run at hand.

The suspects are the statements that the compiler loses (`passes.lost_statements`), those that spoil a buffer or
change places (`passes.shared_buffers`), and the lines on which the run has seen that the compiled code would get
another value (`passes.miscompiles`). Many are harmless, such as a `break` that is not taken, or a negative count of
iterations. So the program runs again as it would be compiled.
"""

from __future__ import annotations

import time
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from harness.card.memory import View
from harness.core.finding import CaseError, Finding
from harness.core.versions import Version
from harness.engines.accepting import run_accepting
from harness.ir.nodes import Loc
from harness.passes.miscompiles import as_compiled
from harness.sim.run import Executable, Finished, RunOptions

_MAX_TRIED = 8  # Lines that are tried one by one, at the cost of a run each.
_SLOWDOWN, _GRACE = 20, 5.0  # A compiled loop may never end. It gets this many times the run's seconds, and more.


def run_confirming(executable: Executable, arguments: Sequence[Any], options: RunOptions) -> Finished:
    """As `run_accepting`, with a finding for each miscompile that does harm."""
    program, started = executable.program, time.monotonic()
    try:
        finished = run_accepting(executable, arguments, options)
    except CaseError as error:
        error.findings = [each for each in error.findings if each.kind != "miscompile"]
        raise
    others = [each for each in finished.findings if each.kind != "miscompile"]
    if len(others) == len(finished.findings) and not program.foreseen:
        return finished
    if options.purpose != "test":
        return replace(finished, findings=others)
    limit = _SLOWDOWN * (time.monotonic() - started) + _GRACE

    def do_harm(findings: Sequence[Finding]) -> bool:
        changed = as_compiled(program, {Loc(each.file or "", each.line or 0) for each in findings})
        try:
            compiled = run_accepting(Executable(changed), arguments, options.for_rerun(limit, purpose="mutant"))
        except CaseError:
            return True
        known = {(each.code, each.line) for each in finished.findings}
        faults = (each for each in compiled.findings if each.stops and (each.code, each.line) not in known)
        return any(faults) or not all(map(_same, _results(finished), _results(compiled)))

    suspects = [each for each in (*finished.findings, *program.foreseen) if each.kind == "miscompile"]
    guilty = [each for each in program.foreseen if each.kind != "miscompile"]
    if suspects and do_harm(suspects):
        alone = [each for each in suspects[:_MAX_TRIED] if suspects[1:] and do_harm([each])]
        # Otherwise the one with which the harm begins, as they are added in turn.
        guilty += alone or [suspects[bisect_left(range(1, len(suspects)), True, key=lambda n: do_harm(suspects[:n]))]]
    if program.arch == "a2a3":
        guilty = [_if_mended(each, Version(program.version), options.config.enable_buffer_ir) for each in guilty]
    return replace(finished, findings=[*guilty, *others])


def _if_mended(finding: Finding, version: Version, buffer_ir: bool | None) -> Finding:
    """Newer compilers mend these faults in some kernels, and we know that only by reading. So a warning remains."""
    if buffer_ir and finding.code in ("miscompile.shared-buffer", "miscompile.freed-buffer", "miscompile.lost-copy"):
        mend, doubt = "buffer IR", "`enable_buffer_ir` does not cover this kernel"
    elif finding.code == "miscompile.shared-buffer" and finding.values["memory"] == "Mat":
        mend, doubt = "live tiles in Mat", "your PyPTO lacks the fix for tiles in Mat"
    else:
        return finding
    if not version.does(mend):
        return replace(finding, cure=f"{finding.cure}. {version.note(mend)}")
    return replace(finding, severity="warning", problem=f"{finding.problem}. That happens only if {doubt}")


def _results(finished: Finished) -> list[View]:
    return [each for each in (*finished.arguments, *finished.returned) if isinstance(each, View)]


def _same(a: View, b: View) -> bool:
    undefined = [0 if (origins := each.origins()) is None else np.count_nonzero(origins) for each in (a, b)]
    is_equal = a.data.tobytes() == b.data.tobytes() or np.array_equal(a.data, b.data)  # A zero may change its sign.
    return is_equal and undefined[0] == undefined[1]
