"""Counts the planted faults that are caught, and the honest kernels that are not passed in silence.

    python -m benchmarks.verdicts [--held-out] [--seed N] [--only TEXT] [--styles ...] [--modes ...] [--verbose]

Each kernel meets each style of golden. With no tolerance only an error counts as caught. With
rtol = atol = 1e-2, and as a script that asserts as much, a warning of a mismatch counts too. An honest kernel counts as
a false alarm if it gets any finding of a mismatch. It exits with 1 on a false alarm, or if it misses a mark.
"""

import argparse
import ast
import json
import os
import runpy
import subprocess
import sys
import tempfile
import textwrap
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.verdicts import assorted, held_out, inference, training
from benchmarks.verdicts.kind import Edits, Kind
from harness import PTOTestCase, RunConfig, TensorSpec, TestRunner, standin
from harness.core.finding import Finding, render

TUNED_ON = [*training.KINDS, *inference.KINDS, *assorted.KINDS]
KINDS = [*TUNED_ON, *held_out.KINDS]
STYLES = ("plain", "modules", "numpy", "beforehand")
MODES = ("none", "tolerance", "script")
GROUPS = ("honest", "faults", "narrowings")
MARKS = {
    ("none", "faults"): 0.99,
    ("none", "narrowings"): 0.9,
    ("tolerance", "faults"): 0.97,
    ("script", "faults"): 0.97,
}
LOOSE = 1e-2


class Casts(ast.NodeTransformer):
    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = getattr(node.func, "id", "")
        if name not in ("wide", "bf16", "fp16"):
            return node
        operand = ast.unparse(node.args[0])
        narrowed = operand if name == "wide" else f"pl.cast({operand}, pl.{name.upper()})"
        return ast.parse(f"pl.cast({narrowed}, pl.FP32)", mode="eval").body


def write_kernel(kind: Kind, edits: Edits, folder: str) -> Path:
    body = textwrap.dedent(kind.body)
    for old, new in zip(edits[::2], edits[1::2], strict=True):
        assert old in body, f"{kind.name} has no {old!r}"
        body = body.replace(old, new)
    names = {**kind.inputs, **kind.outputs}
    parameters = ", ".join(
        f"{name}: {'pl.InOut[pl.Tensor]' if name in kind.outputs else 'pl.Tensor'}" for name in names
    )
    head = f"import pypto.language as pl\n@pl.jit\ndef kernel({parameters}):\n with pl.at(level=pl.Level.CORE_GROUP):\n"
    text = f"{head}{textwrap.indent(body, '  ')}\n return {', '.join(kind.outputs)}\n"
    file = Path(tempfile.mkdtemp(dir=folder), "kernel.py")
    file.write_text(ast.unparse(Casts().visit(ast.parse(text))))
    return file


def load(file: Path | str) -> Any:
    return runpy.run_path(str(file))["kernel"]


def tensors_of(kind: Kind, seed: int) -> dict[str, Tensor]:
    torch.manual_seed(seed)
    tensors = {name: each.draw(each.shape).to(each.dtype) for name, each in kind.inputs.items()}
    return tensors | {name: torch.zeros(each.shape, dtype=each.dtype) for name, each in kind.outputs.items() if each}


def results_of(kind: Kind, style: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    inputs = {name: tensors[name].float() for name in kind.inputs}
    if style == "numpy":
        assert kind.numpy
        results = kind.numpy(**{name: x.numpy() for name, x in inputs.items()})
    else:
        results = (kind.modules if style == "modules" else kind.plain)(**inputs)
    listed = results if isinstance(results, tuple) else (results,)
    return {
        name: torch.as_tensor(x).detach().to(tensors[name].dtype) for name, x in zip(kind.outputs, listed, strict=True)
    }


class Trial(PTOTestCase):
    def __init__(self, kind: Kind, program: Any, style: str, tensors: dict[str, Tensor], **settings: Any) -> None:
        super().__init__(RunConfig(platform=kind.platform, **settings))
        self.kind, self.program, self.style, self.tensors = kind, program, style, tensors
        self.kept = results_of(kind, style, tensors) if style == "beforehand" else None

    def define_tensors(self) -> list[TensorSpec]:
        outputs = self.kind.outputs
        return [
            TensorSpec(name, list(x.shape), x.dtype, x, is_output=name in outputs) for name, x in self.tensors.items()
        ]

    def get_program(self) -> Any:
        return self.program

    def compute_expected(self, tensors: dict[str, Tensor], params: object = None) -> None:
        for name, values in (self.kept or results_of(self.kind, self.style, tensors)).items():
            tensors[name][:] = values


def as_a_case(kind: Kind, file: Path, style: str, mode: str, seed: int) -> list[Finding]:
    settings = {"rtol": LOOSE, "atol": LOOSE} if mode == "tolerance" else {}
    findings = TestRunner().run(Trial(kind, load(file), style, tensors_of(kind, seed), **settings)).findings
    if any(each.kind != "mismatch" and each.severity == "error" for each in findings):
        sys.exit(f"a mistake in the benchmark's {kind.name}:\n{render(findings)}")
    return findings


SCRIPT = """
import torch
from benchmarks.verdicts.__main__ import KINDS, LOOSE, load, results_of, tensors_of

kind = KINDS[{kind}]
tensors = tensors_of(kind, {seed})
expected = results_of(kind, {style!r}, tensors)
load({file!r})(*tensors.values())
for name, values in expected.items():
    assert torch.allclose(tensors[name].float(), values.float(), rtol=LOOSE, atol=LOOSE)
"""


class Planted(NamedTuple):
    kind: Kind
    group: str
    name: str
    file: Path
    style: str


def as_scripts(trials: list[Planted], platform: str, seed: int, folder: str) -> list[list[Finding]]:
    """One run of `pytest --scripts` for them all. A script that fails by itself counts as an error."""
    home = Path(tempfile.mkdtemp(dir=folder))
    scripts = [home / f"script_{index}_.py" for index in range(len(trials))]
    for script, trial in zip(scripts, trials, strict=True):
        text = SCRIPT.format(kind=KINDS.index(trial.kind), seed=seed, style=trial.style, file=str(trial.file))
        script.write_text(f"import pypto.language\nif __name__ == '__main__':{textwrap.indent(text, '    ')}")
    command = [sys.executable, "-m", "pytest", "--scripts", "--platform", platform, "--findings-json=found.json"]
    environment = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])}
    said = subprocess.run(
        [*command, "-rf", "--tb=no"], cwd=home, env=environment, capture_output=True, text=True
    ).stdout
    records = json.loads((home / "found.json").read_text())["findings"]
    own = Finding("mismatch.values", "error", "the script's own check fails")
    return [
        [Finding.from_json(each) for each in records if script.name in each["test"]]
        + [own] * (f"FAILED {script.name}" in said)
        for script in scripts
    ]


def plant(kind: Kind, options: argparse.Namespace, folder: str) -> Iterator[Planted]:
    groups = {"honest": {"as written": (), **kind.honest}, "faults": kind.faults, "narrowings": kind.narrowings}
    for group in options.groups:
        for name, edits in groups[group].items():
            file = write_kernel(kind, edits, folder)
            styles = (style for style in options.styles if style != "numpy" or kind.numpy)
            yield from (Planted(kind, group, name, file, style) for style in styles)


def judged(trials: list[Planted], mode: str, seed: int, folder: str) -> Iterator[tuple[Planted, list[Finding]]]:
    if mode != "script":
        yield from ((each, as_a_case(each.kind, each.file, each.style, mode, seed)) for each in trials)
        return
    # Of a script's reference only the result is seen, so one style stands for all.
    scripts = [each for each in trials if each.style == trials[0].style]
    for platform in sorted({each.kind.platform for each in scripts}):
        some = [each for each in scripts if each.kind.platform == platform]
        yield from zip(some, as_scripts(some, platform, seed, folder), strict=True)


def is_caught(trial: Planted, mode: str, findings: list[Finding], verbose: bool) -> bool:
    found = [each for each in findings if each.kind == "mismatch"]
    needs_error = mode == "none" and trial.group != "honest"
    caught = any(each.severity == "error" or not needs_error for each in found)
    if verbose and caught == (trial.group == "honest"):
        said = [each.message.splitlines()[0] for each in found[:2]] or "no finding"
        print(f"{trial.kind.name}, {trial.name}, {trial.style}, {mode}: {said}", flush=True)
    return caught


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--held-out", action="store_true", help="the kinds that the rules were not tuned on")
    parser.add_argument("--seed", type=int, default=0, help="of the inputs")
    parser.add_argument("--only", default="", help="only the kinds whose name has this text")
    for name, choices in (("styles", STYLES), ("modes", MODES), ("groups", GROUPS)):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=choices)
    parser.add_argument("--verbose", action="store_true", help="show each false alarm and each miss")
    options = parser.parse_args()
    standin.install()
    tried, caught = Counter[tuple[str, ...]](), Counter[tuple[str, ...]]()
    kinds = held_out.KINDS if options.held_out else TUNED_ON
    with tempfile.TemporaryDirectory() as folder:
        trials = [each for kind in kinds if options.only in kind.name for each in plant(kind, options, folder)]
        for mode in options.modes:
            for trial, findings in judged(trials, mode, options.seed, folder):
                keys = [(mode, trial.style, trial.group), (mode, "all", trial.group)]
                tried.update(keys)
                caught.update(keys * is_caught(trial, mode, findings, options.verbose))
    print("| Check | Golden | False alarms | Faults of logic caught | Narrowings caught |\n|---|---|--:|--:|--:|")
    for mode in options.modes:
        for style in ["all"] if mode == "script" else [*options.styles, "all"]:
            cells = (f"{caught[mode, style, group]} of {tried[mode, style, group]}" for group in GROUPS)
            print(f"| {mode} | {style} | {' | '.join(cells)} |")
    short = [
        f"{mode}, {group}"
        for (mode, group), mark in MARKS.items()
        if caught[mode, "all", group] < mark * tried[mode, "all", group]
    ]
    short += [f"{mode}, honest" for mode in options.modes if caught[mode, "all", "honest"]]
    sys.exit(f"the verdict falls short for: {'; '.join(short)}" if short else 0)


if __name__ == "__main__":
    main()
