"""Static checks of a program against the rules of its architecture. Each is paid once for a kernel."""

from harness.checks import dtypes
from harness.core.finding import Finding
from harness.ir.nodes import Program

_PASSES = [dtypes.check]


def check(program: Program) -> list[Finding]:
    return list(dict.fromkeys(finding for run in _PASSES for finding in run(program)))
