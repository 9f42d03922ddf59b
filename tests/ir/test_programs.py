"""The IR is data: it can be printed, stored, verified and rewritten."""

import pickle
from dataclasses import FrozenInstanceError, replace
from pathlib import Path

import pytest
from ir_verifier import verify

from harness import standin
from harness.ir import nodes
from harness.ir.printer import show
from harness.ir.rewrite import map_functions, rewritten, with_body
from harness.ir.types import TensorType
from harness.ir.walk import functions, kernels, walk
from harness.language.entry import Front
from harness.ops.operands import literal

standin.install()

import pypto.language as pl  # noqa: E402

from kernels import layers  # noqa: E402
from kernels.paged_attention import paged_attention  # noqa: E402

SNAPSHOTS = Path(__file__).parents[1] / "snapshots"


def tensor(dtype, *shape):
    return nodes.Var(TensorType(dtype, shape))


def built(source, *arguments):
    front = Front(source)
    program, findings = front.build(
        "a2a3", dict(zip(front.entry.signature.parameters, arguments, strict=False)), version="2026-08"
    )
    assert not findings
    return program


PROGRAMS = {
    "rms_norm": lambda: built(
        layers.rms_norm, tensor(pl.BF16, 32, 128), tensor(pl.FP32, 1, 128), tensor(pl.BF16, 32, 128), literal(0.5)
    ),
    "swiglu": lambda: built(layers.swiglu, *(tensor(pl.FP16, 64, 64) for _ in range(4))),
    "paged_attention": lambda: built(
        paged_attention(heads=16, head_dim=16, block_size=16, batch=2, max_blocks=4, pages=8, dtype=pl.BF16)
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_our_kernels_print_as_recorded(name, request):
    program, snapshot = PROGRAMS[name](), SNAPSHOTS / f"{name}.ir"
    verify(program)
    if request.config.getoption("update_snapshots"):
        snapshot.write_text(show(program))
    assert show(program) == snapshot.read_text(), "if that is meant, run: pytest tests/ir --update-snapshots"


def test_a_program_holds_no_code_and_cannot_be_changed():
    program = PROGRAMS["paged_attention"]()
    assert show(pickle.loads(pickle.dumps(program))) == show(program)
    for stmt in (stmt for function in functions(program.entry) for stmt in walk(function.body)):
        with pytest.raises(FrozenInstanceError):
            stmt.loc = None


def changed(program, change):
    return map_functions(program, lambda function: with_body(function, rewritten(function.body, change)))


def test_a_pass_leaves_the_old_program_alone_and_shares_what_it_keeps():
    program = PROGRAMS["paged_attention"]()
    before, (first, *others) = show(program), kernels(program)
    new = changed(program, lambda stmt: [] if stmt is first.body[-1] else [stmt])
    assert show(program) == before != show(new)
    assert kernels(new)[1:] == others and kernels(new)[0] is not first


def is_op(stmt):
    return isinstance(stmt, nodes.Apply) and bool(stmt.results)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda stmt: [] if is_op(stmt) else [stmt], "is never assigned"),
        (lambda stmt: [stmt, stmt] if is_op(stmt) else [stmt], "assigned more than once"),
        (lambda stmt: [replace(stmt, inputs=(len,)) if is_op(stmt) else stmt], "is code"),
        (lambda stmt: [replace(stmt, arguments=()) if is_op(stmt) else stmt], "has 0 arguments"),
        (lambda stmt: [nodes.Break(stmt.loc) if isinstance(stmt, nodes.Return) else stmt], "outside any loop"),
        (lambda stmt: [nodes.RuntimeScope(stmt.loc, False, ()), stmt], "only an orchestrator holds"),
        (
            lambda stmt: [replace(stmt, parts=(replace(stmt.parts[0], args=()),)) if hasattr(stmt, "parts") else stmt],
            "do not meet its parameters",
        ),
    ],
)
def test_the_verifier_names_what_is_malformed(change, words):
    with pytest.raises(ValueError, match=words):
        verify(changed(PROGRAMS["rms_norm"](), change))
