"""Calling a program directly on torch tensors, outside a case."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from harness.core.config import resolve_config
from harness.core.dtypes import DataType
from harness.core.finding import CaseError
from harness.core.specs import ScalarSpec, TensorSpec
from harness.engines.embedded import EmbeddedEngine


def call(program: Any, arguments: dict[str, Any], config: Any) -> None:
    tensors = {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}
    specs = [
        TensorSpec(name, list(t.shape), DataType.from_torch(t.dtype), is_output=True) for name, t in tensors.items()
    ]
    scalars = [
        ScalarSpec(n, v, "float" if isinstance(v, float) else "int64") for n, v in arguments.items() if n not in tensors
    ]
    compiled = EmbeddedEngine().compile(program, specs, scalars, resolve_config(config))
    execution = compiled.execute(tensors)
    findings = [*compiled.findings, *execution.findings]
    if any(finding.severity == "error" for finding in findings):
        raise CaseError(findings)
    for name, tensor in tensors.items():
        tensor.copy_(execution.outputs[name])
        if name in execution.undefined:
            undefined = execution.undefined[name]
            findings += undefined.explain(undefined.mask)
            tensor.view(torch.uint8).reshape(*tensor.shape, -1)[undefined.mask] = 255
    for finding in findings:
        warnings.warn(str(finding), stacklevel=3)
