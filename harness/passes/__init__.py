"""Passes that make a new program from an old one, as the real compiler's would."""

from dataclasses import replace

from harness.core.finding import Finding
from harness.ir.nodes import Program
from harness.ops.builder import Builder
from harness.passes import kernels, miscompiles, orchestration, strides
from harness.passes.lost_statements import lost_statements
from harness.passes.shared_buffers import buffer_findings


def finish(program: Program, builder: Builder, auto_scope: bool) -> Program:
    """The passes that follow reading, and come before the checks. Their findings go to `builder`."""
    if program.on_host:  # The program of each card was finished when it was read.
        return orchestration.finish_host(program, builder)
    program = kernels.fold_unrolled(kernels.finish_lanes(program, builder))
    program = orchestration.fuse_assembles(program, builder)
    program = orchestration.derive_directions(program, builder.findings)
    program = orchestration.derive_tags(program)
    return orchestration.add_scopes(program) if auto_scope else program


def prepare(program: Program, findings: list[Finding]) -> Program:
    """The passes that only a run needs. They take a program that has passed its checks."""
    watched = miscompiles.watch(strides.check_slices(program), findings)
    program = kernels.mark_halves(kernels.add_pipe_buffers(watched))
    lost = dict.fromkeys(each.finding for each in lost_statements(program).values())
    return replace(program, foreseen=(*lost, *buffer_findings(program)))
