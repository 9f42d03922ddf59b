"""Static checks of a program against the rules of its architecture. Each is paid once for a kernel."""

from collections import Counter
from dataclasses import replace
from functools import cache

from harness.checks import assembler, capacity, cores, instructions, lifetimes, tasks
from harness.checks.tiles import Placed
from harness.core.config import MemoryPlanner
from harness.core.finding import Finding
from harness.ir.nodes import Apply, Call, Function, Program, Stmt
from harness.ir.op import Op
from harness.ir.placement import core_kind
from harness.ir.rewrite import inlined, rewritten, with_body
from harness.ir.walk import chips, functions, kernels, walk
from harness.ops.deadline import NEVER, Deadline

_OF_KERNELS = [
    instructions.check_dtypes,
    instructions.check_memories,
    instructions.check_layouts,
    instructions.check_cache_policies,
    instructions.check_pipelines,
    instructions.check_alignment,
    instructions.check_extents,
    capacity.check,
    lifetimes.check_scratch,
    instructions.check_stores,
    instructions.check_copies,
    instructions.check_narrowing,
    assembler.check,
    cores.check,
    lifetimes.check_slots,
    lifetimes.check_rings,
]


def check(program: Program, deadline: Deadline = NEVER, planner: MemoryPlanner | None = None) -> list[Finding]:
    findings = [each for kernel in kernels(program) for each in _of_kernel(kernel, program.arch, planner, deadline)]
    for chip in chips(program):
        findings += [*lifetimes.check_scopes(chip.entry), *tasks.check_tasks(chip), *cores.check_launches(chip)]
    return list(dict.fromkeys([*findings, *tasks.check_ranks(program)]))


def _of_kernel(kernel: Function, arch: str, planner: MemoryPlanner | None, deadline: Deadline) -> list[Finding]:
    """No check meets a `Call`: each sees the kernel with its calls written out."""

    def findings(function: Function) -> list[Finding]:
        placed, found = Placed(function, arch, planner), list[Finding]()
        for run in _OF_KERNELS:
            deadline.check(kernel.loc)
            found.extend(run(placed))
        return found

    abridged = planner is not MemoryPlanner.PTOAS and _abridged(kernel, arch)
    if abridged and not findings(abridged):
        return []
    return findings(with_body(kernel, inlined(kernel.body)))


_HELPER = Op(("ir.helper",), "helper")
_WRITTEN_OUT = 1  # Of the `Call`s. The first call of all is in place already.
_LEAST_SAVED = 2_000  # Statements. A smaller kernel is checked in full at once.


def _abridged(kernel: Function, arch: str) -> Function | None:
    """A form of a kernel that calls a long helper many times, which takes far less time to check.

    The first two calls of each helper are written out. Each later one is a single op, whose scratch is all the memory
    that the helper could need. That overstates the need, so if anything is found, the kernel is checked again in full.
    None if this would save little, or if the kernel also has cube work, whose memories depend on every use.
    """
    called = [stmt.function for each in functions(kernel) for stmt in walk(each.body) if isinstance(stmt, Call)]
    if sum(len(function.body) for function in called) < _LEAST_SAVED or core_kind([kernel]) != "vector":
        return None
    counts = Counter[Function]()

    def is_early(call: Call) -> bool:
        counts[call.function] += 1
        return counts[call.function] <= _WRITTEN_OUT

    @cache
    def need(helper: Function) -> int:
        return capacity.vector_bytes(Placed(with_body(helper, rewritten(helper.body, as_one_op)), arch))

    def as_one_op(stmt: Stmt) -> list[Stmt]:
        if not isinstance(stmt, Call):
            return [stmt]
        effects = replace(stmt.effects, scratch=need(stmt.function))
        return [Apply(stmt.loc, _HELPER, (), stmt.args, stmt.results, effects, _HELPER.name, False, True, None)]

    return with_body(kernel, rewritten(inlined(kernel.body, is_early), as_one_op))
