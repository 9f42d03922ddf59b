"""Runs each probe on the simulator and through the real toolchain, and tabulates the differences in Markdown."""

from __future__ import annotations

import runpy
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from harness import engines
from harness.conformance.probes import OpProbe
from harness.core.config import RunConfig
from harness.core.finding import CaseError
from harness.engines.toolchain.counterparts import counterpart_of

# How PyPTO's own simulator differs from ours, which follows the instruction set's headers for a card.
# Each entry has a reason, and for each probe that it explains, how many elements differ.
RECORDED: dict[str, list[tuple[str, dict[str, int]]]] = {
    "a2a3sim": [
        (
            "It rounds to a float dtype to the nearest even value, whatever the mode",
            {
                "cast FP32 to FP16, round": 172,
                "cast FP32 to BF16, round": 172,
                "cast FP32 to FP16, floor": 214,
                "cast FP32 to BF16, floor": 214,
                "cast FP32 to FP16, ceil": 214,
                "cast FP32 to BF16, ceil": 214,
                "cast FP32 to FP16, trunc": 170,
                "cast FP32 to BF16, trunc": 170,
                "cast FP32 to FP16, odd": 342,
                "cast INT32 to FP32, round": 341,
            },
        ),
        ("It takes the mode `odd` to an integer for rounding ties to odd", {"cast FP32 to INT32, odd": 256}),
        (
            "It leaves a float that an integer cannot hold to the host's C++ cast",
            {"cast FP32 to INT32, overflow": 307, "cast FP32 to INT16, overflow": 256},
        ),
        (
            "It finds a maximum by C++ comparisons, which pass over a NaN",
            {"maximum FP32, NaN": 128, "row_max FP32, NaN": 13, "col_argmax FP32, NaN": 25},
        ),
        (
            "It computes this exactly, where an a2a3 card works in FP32",
            {"sub INT32, a large scalar": 512, "rem FP32": 240, "fmod FP32": 240, "rem INT32": 308},
        ),
        ("It keeps what the target held, which a card clears first", {"scatter FP32, repeated indices": 195}),
        (
            "It reduces element after element, where a card combines partial results",
            {"col_sum FP16, with scratch": 20, "row_sum FP32": 15, "row_prod FP16": 16},
        ),
    ],
}


def known_reason(platform: str, probe: str, differing: int) -> str | None:
    return next((reason for reason, counts in RECORDED.get(platform, ()) if counts.get(probe) == differing), None)


@dataclass(frozen=True)
class Answer:
    """What one side made of a probe. With neither a value nor an error, it was only compiled."""

    value: torch.Tensor | None = None
    error: str | None = None
    device: str | None = None


def run_on_both(probes: Sequence[OpProbe], config: RunConfig) -> Iterator[tuple[OpProbe, Answer, Answer]]:
    """Each probe with the simulator's answer and the real one, as the device gives them."""
    with tempfile.TemporaryDirectory(prefix="pto-harness-") as folder:
        for number, probe in enumerate(probes):
            (file := Path(folder, f"probe_{number}.py")).write_text(probe.source())
            kernel = runpy.run_path(str(file))["probe"]
            simulated = answer(probe, counterpart_of(kernel), replace(config, engine="embedded"))
            yield probe, simulated, answer(probe, kernel, replace(config, simulate=False))


def answer(probe: OpProbe, kernel: object, config: RunConfig) -> Answer:
    specs, tensors = probe.specs(), dict(probe.inputs)
    tensors["result"] = torch.zeros(*specs[-1].shape, dtype=specs[-1].dtype.torch_dtype)
    try:
        compiled = engines.load(config.engine).compile(kernel, specs, [], config)
        if config.codegen_only:
            return Answer()
        execution = compiled.execute(tensors)
        findings = [finding for finding in execution.findings if finding.severity == "error"]
        for undefined in execution.undefined.values():
            findings += undefined.explain(undefined.mask)
        if findings:
            raise CaseError(findings, execution.device)
    except CaseError as error:
        return Answer(error=f"[{error.findings[0].kind}] {error.findings[0].message}", device=error.device)
    return Answer(execution.outputs["result"], device=execution.device)


VERSION = 1  # Of the page's format.

Outcome = Literal["same", "close", "compiled", "known", "differs", "failed"]
_MEANINGS: dict[Outcome, str] = {
    "same": "Equal in every element",
    "close": "Within the rounding that the probe allows",
    "compiled": "Compiled by both, and not run",
    "known": "Different in a way that is recorded of PyPTO's simulator",
}
_ERROR_LENGTH = 600


@dataclass(frozen=True)
class Comparison:
    probe: OpProbe
    outcome: Outcome
    extent: str = ""  # How many elements differ, and by how much.
    detail: str = ""  # The worst of them, or the error.

    @property
    def agrees(self) -> bool:
        return self.outcome in _MEANINGS


def compare(probe: OpProbe, simulated: Answer, real: Answer, platform: str) -> Comparison:
    errors = [f"{side}: {each.error}" for side, each in (("toolchain", real), ("simulator", simulated)) if each.error]
    if errors:
        return Comparison(probe, "failed", detail=" ".join(error[:_ERROR_LENGTH] for error in errors))
    if real.value is None or simulated.value is None:
        return Comparison(probe, "compiled")
    distance = _distance(real.value, simulated.value)
    if not distance.any():
        return Comparison(probe, "same")
    row, column = divmod(int(distance.argmax()), distance.shape[1])
    worst = float(distance[row, column])
    size = f", by up to {worst:.0f}{' ulp' * real.value.is_floating_point()}" if worst < torch.inf else ""
    operands = {name: tensor for name, tensor in probe.inputs.items() if tensor.shape == distance.shape}
    values = {**operands, "real": real.value, "simulator": simulated.value}
    detail = ", ".join(f"{name} = {tensor[row, column].item()!r}" for name, tensor in values.items())
    count = int(distance.count_nonzero())
    extent = f"{count} of {distance.numel()}{size}"
    if worst > probe.ulps and (reason := known_reason(platform, probe.name, count)):
        return Comparison(probe, "known", extent, f"at [{row}, {column}]: {detail}. {reason}")
    return Comparison(probe, "close" if worst <= probe.ulps else "differs", extent, f"at [{row}, {column}]: {detail}")


def _distance(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """How many values of the dtype lie between the two. Infinite where just one of them is not finite."""
    if not a.is_floating_point():
        return (a.long() - b.long()).double().abs()
    steps = (_rank(a) - _rank(b)).double().abs()
    a, b = a.double(), b.double()
    equal = (a == b) | (a.isnan() & b.isnan())
    return steps.masked_fill(~(a.isfinite() & b.isfinite()), torch.inf).masked_fill(equal, 0)


def _rank(floats: torch.Tensor) -> torch.Tensor:
    """The place of each among the values of its dtype, counted from zero."""
    bits = floats.view(getattr(torch, f"int{8 * floats.itemsize}")).long()
    magnitude = bits & (2 ** (8 * floats.itemsize - 1) - 1)
    return torch.where(bits < 0, -magnitude, magnitude)


def tally(rows: Sequence[Comparison], planned: int) -> str:
    counts = [f"{count} {outcome}" for outcome, count in Counter(row.outcome for row in rows).items()]
    if len(rows) < planned:
        counts.append(f"{planned - len(rows)} not reached")
    return f"{planned} probes: {', '.join(counts)}"


def page(rows: Sequence[Comparison], planned: int, facts: Mapping[str, str]) -> str:
    lines = [f"<!-- pto-harness conformance table, version {VERSION} -->", "# The simulator against the toolchain", ""]
    lines += [*(f"- {name}: {_code(value)}" for name, value in facts.items()), "", f"{tally(rows, planned)}."]
    if unequal := sorted((row for row in rows if row.detail), key=lambda row: row.agrees):
        lines += ["", "| Probe | Op | Outcome | Elements | Worst element, or error |", "|---|---|---|---|---|"]
    for row in unequal:
        cells = row.probe.name, _code(row.probe.body.splitlines()[-1]), row.outcome, row.extent, _code(row.detail)
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    for outcome, meaning in _MEANINGS.items():
        if names := [row.probe.name for row in rows if row.outcome == outcome]:
            lines += ["", f"{meaning}: {'; '.join(names)}."]
    return "\n".join(lines) + "\n"


def _code(text: str) -> str:
    """On one line, and never read as markup."""
    return "`" + " ".join(text.replace("`", "'").split()) + "`"
