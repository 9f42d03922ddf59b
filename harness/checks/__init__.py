"""Static checks of a program against the rules of its architecture. Each is paid once for a kernel."""

from harness.checks import alignment, capacity, cores, dtypes, extents, scratch, spaces, stores, tasks, views
from harness.checks.tiles import Placed
from harness.core.finding import Finding
from harness.ir.nodes import Program
from harness.ir.walk import kernels

_OF_KERNELS = [each.check for each in (dtypes, spaces, alignment, extents, capacity, scratch, stores, views)]


def check(program: Program) -> list[Finding]:
    placed = [Placed(kernel, program.arch) for kernel in kernels(program)]
    findings = [finding for kernel in placed for run in _OF_KERNELS for finding in run(kernel)]
    return list(dict.fromkeys([*findings, *tasks.check(program), *cores.check(program)]))
