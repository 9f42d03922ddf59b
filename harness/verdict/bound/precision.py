"""Which roundings a kernel is granted.

All kernels may compute in FP32. A narrower type counts only if the kernel uses it and some tensor of the case is at
least as coarse, so that no kernel widens its own bound. What is granted then depends on how the kernel uses it:

- Every cast is known to feed only outputs: nothing else was rounded.
- Each other cast is accounted for, by an output of that type or by a matmul (which needs narrow operands): only the
  operands of matmuls, the terms of sums and the outputs may have been rounded.
- It has further casts, computes in that type, or its engine cannot say: any value may have been rounded.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from harness.core.dtypes import DataType
from harness.core.engine import Rounding
from harness.verdict.casting import NEAREST_MODES
from harness.verdict.formats import is_real, unit

SAFETY = 3.0  # The bound in units of the root of the summed squares.
Role = Literal["factor", "term", "operand"]  # Of a matmul, of a sum, of anything else.

_LONGEST_BLIND_SUM = 16384


@dataclass(frozen=True)
class Precision:
    base: torch.dtype
    blind_length: int  # The length of sum to assume in arithmetic that we cannot see.
    narrow: torch.dtype | None = None
    narrow_unit: float = 0.0
    everywhere: bool = False
    spare_casts: int = 0  # Casts that no output accounts for.
    wide_output: bool = False
    narrow_chain: int = 0  # The weight of the roundings of partial sums to `narrow`.

    @property
    def unit(self) -> float:
        return unit(self.base)

    @property
    def step(self) -> float:
        """The unit roundoff of the steps inside one op of the golden."""
        return self.narrow_unit if self.everywhere else self.unit

    @property
    def narrows_inside(self) -> bool:
        """Whether the kernel narrows more than its outputs."""
        return self.everywhere or self.spare_casts > 0

    @property
    def shared_gain(self) -> float:
        """How far a few rounded factors can scale a whole output."""
        return self.narrow_unit * (2 if self.everywhere else 1)

    def may_round(self, role: Role) -> bool:
        if self.narrow is None:
            return False
        return self.everywhere or role == "factor" or (role == "term" and (self.narrows_inside or self.wide_output))


def too_coarse(roundings: Sequence[Rounding], tensors: Collection[torch.Tensor]) -> list[Rounding]:
    """The roundings to a type coarser than every tensor of the case."""
    coarsest = max((unit(t.dtype) for t in tensors if is_real(t.dtype)), default=0.0)
    return [r for r in roundings if _unit(r.dtype) > max(coarsest, unit(torch.float32))]


def grant(
    roundings: Sequence[Rounding] | None, tensors: Collection[torch.Tensor], outputs: Mapping[str, torch.Tensor]
) -> Precision:
    dtypes = {t.dtype for t in tensors if is_real(t.dtype)}
    base = torch.float64 if dtypes == {torch.float64} else torch.float32
    length = min(max(t.numel() for t in tensors), _LONGEST_BLIND_SUM)
    if roundings is None:
        # No hardware computes in 8 bits, so such tensors say nothing about the intermediates.
        narrow = max((dtype for dtype in dtypes if dtype.itemsize > 1), key=unit, default=base)
        if unit(narrow) <= unit(base):
            return Precision(base, length)
        # The parts of a split sum meet in the output, so they are narrow only if that is.
        chain = 2 if any(t.dtype == narrow for t in outputs.values()) else 0
        return Precision(base, length, narrow, unit(narrow), everywhere=True, narrow_chain=chain)
    refused = too_coarse(roundings, tensors)
    sites = [r for r in dict.fromkeys(roundings) if r not in refused and _unit(r.dtype) > unit(base) and not r.last_for]
    spare = list(sites)
    for name, output in outputs.items():
        final = [r for r in spare if not r.arithmetic and r.dtype.torch_dtype == output.dtype]
        if final and not any(name in r.last_for for r in roundings):
            spare.remove(final[0])
    if not sites:
        return Precision(base, length)
    coarsest = max(spare or sites, key=lambda r: _unit(r.dtype)).dtype
    arithmetic = any(r.arithmetic for r in spare)
    everywhere = arithmetic or len(spare) > 1
    return Precision(
        base,
        length,
        coarsest.torch_dtype,
        _unit(coarsest) * (1 if all(r.mode in NEAREST_MODES for r in spare) else 2),
        everywhere=everywhere,
        spare_casts=len(spare),
        wide_output=any(is_real(t.dtype) and unit(t.dtype) < _unit(coarsest) for t in outputs.values()),
        narrow_chain=32 if arithmetic else 1,
    )


def _unit(dtype: DataType) -> float:
    """Infinite for the types that torch cannot hold one to an element: no tensor of a case is as coarse."""
    try:
        return unit(dtype.torch_dtype) if is_real(dtype.torch_dtype) else torch.inf
    except ValueError:
        return torch.inf
