"""Judges one execution against a reference."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from harness.core.engine import Execution, Rounding
from harness.core.finding import Finding
from harness.verdict.reference import Reference


@dataclass
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    compared: int = 0
    tolerance_used: float = 0.0
    tolerance_time: float = 0.0
    error_maps: dict[str, str] = field(default_factory=dict)
    heat_maps: dict[str, bytes] = field(default_factory=dict)


def judge(
    reference: Reference,
    execution: Execution,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    roundings: Sequence[Rounding] | None = None,
    explain: bool = True,
) -> Verdict:
    verdict = Verdict()
    for name, expected in reference.expected.items():
        actual = execution.outputs[name]
        default = 64 * torch.finfo(actual.dtype).eps if actual.is_floating_point() else 0.0
        got, want = actual.double(), expected.double()
        compared = ~want.isnan()
        verdict.compared += int(compared.sum())
        if (undefined := execution.undefined.get(name)) and (undefined.mask & compared).any():
            verdict.findings += undefined.explain(undefined.mask & compared)
            compared &= ~undefined.mask
        close = torch.isclose(got, want, default if rtol is None else rtol, default if atol is None else atol)
        if (wrong := compared & ~close).any():
            message = f"{name}: {int(wrong.sum())} elements differ, first at {wrong.nonzero()[0].tolist()}"
            verdict.findings.append(Finding("mismatch", "error", message))
    if not verdict.compared:
        verdict.findings.append(Finding("vacuous", "error", "nothing was compared"))
    return verdict
