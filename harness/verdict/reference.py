"""Runs the user's golden on private copies."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from harness.core.finding import CaseError, Finding

if TYPE_CHECKING:
    from harness.core.specs import TensorSpec


@dataclass
class Reference:
    expected: dict[str, torch.Tensor]


def run_golden(
    golden: Callable[[dict[str, torch.Tensor]], object],
    tensors: Mapping[str, torch.Tensor],
    specs: Sequence[TensorSpec],
) -> Reference:
    copies = {name: tensor.clone() for name, tensor in tensors.items()}
    try:
        golden(copies)
    except Exception as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        message = f"the golden raised {type(error).__name__}: {error}"
        raise CaseError([Finding("golden", "error", message, frame.filename, frame.lineno)]) from None
    return Reference({spec.name: copies[spec.name] for spec in specs if spec.is_output})
