"""Kernels of `benchmarks.hunt` that we once misjudged, each with what PyPTO's simulator made of it."""

import runpy

import pytest

from benchmarks.generated import generate, module_text, share_of, tensors
from harness import RunConfig, TensorSpec, standin
from harness.core.config import resolve_config
from harness.engines.embedded import EmbeddedEngine


def simulate(family, seed, folder):
    standin.install()
    kernel, given = generate(family, seed), tensors(family)
    (file := folder / "generated.py").write_text(module_text([kernel]))
    specs = [TensorSpec(name, list(x.shape), x.dtype, is_output=name not in "nxp") for name, x in given.items()]
    program, config = runpy.run_path(str(file))["program"], resolve_config(RunConfig())
    execution = EmbeddedEngine().compile(program, [spec.resolved() for spec in specs], [], config).execute(given)
    return share_of(kernel, execution.outputs), {finding.code for finding in execution.findings}


@pytest.mark.parametrize(
    ("family", "seed", "code"),
    [
        ("tiles", 2, "shared-buffer"),  # A pl.unroll gives one tile two names.
        ("tiles", 121, "shared-buffer"),  # So does a loop of one iteration.
        ("tiles", 138, "shared-buffer"),  # A branch hands on what pl.assemble has changed in place.
        ("tensors", 15, "shared-buffer"),
        ("tensors", 35, "freed-buffer"),  # After a branch.
        ("tiles", 189, "freed-buffer"),  # After two loops.
        ("scalars", 265, "pipelined-read"),  # In a branch that the compiler decides.
        ("scalars", 438, "pipelined-read"),
    ],
)
def test_one_that_differs_there_is_reported(family, seed, code, tmp_path):
    assert simulate(family, seed, tmp_path)[1] == {f"miscompile.{code}"}


@pytest.mark.parametrize(("family", "seed", "first"), [("orchestrator", 63, 999995), ("scalars", 172, 1000001)])
def test_a_negative_constant_in_a_decided_branch_is_folded_as_there(family, seed, first, tmp_path):
    (out, *_), codes = simulate(family, seed, tmp_path)
    assert (out[0], codes) == (first, set())


def test_a_pipeline_that_runs_its_stages_once_has_constant_indices(tmp_path):
    (out, *_), codes = simulate("scalars", 10120, tmp_path)
    assert (out[:12].tolist(), codes) == ([0] * 10 + [1, 1], set())


def test_a_constant_of_one_unrolled_iteration_is_not_blamed_in_the_next(tmp_path):
    assert not simulate("orchestrator", 421, tmp_path)[1]


@pytest.mark.parametrize(
    ("family", "seed", "codes"),
    [
        ("tiles", 24, {"syntax.self-copy"}),
        ("orchestrator", 20120, set()),  # Its loop of one iteration is in an arm that the compiler drops.
    ],
)
def test_what_the_compiler_fails_on(family, seed, codes, tmp_path):
    assert {code for code in simulate(family, seed, tmp_path)[1] if code.startswith("syntax")} == codes
