"""Facts about floating-point formats, and other small functions of tensors."""

import math

import torch

# How many bits follow the point. torch.finfo gets some of the 8-bit formats wrong.
_FRACTION_BITS = {"float8_e4m3fn": 3, "float8_e5m2": 2, "float8_e8m0fnu": 0}


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_real(dtype: torch.dtype) -> bool:
    """Whether an element is one floating-point number. Packed pairs of 4-bit floats are treated as bytes."""
    return dtype.is_floating_point and not name_of(dtype).endswith("_x2")


def unit(dtype: torch.dtype) -> float:
    """The unit roundoff: the largest relative error of one rounding to nearest."""
    bits = _FRACTION_BITS.get(name_of(dtype))
    return torch.finfo(dtype).eps / 2 if bits is None else 2.0 ** -(bits + 1)


def tiny(dtype: torch.dtype) -> float:
    """The smallest normal number. Below it the spacing stops shrinking."""
    return torch.finfo(dtype).tiny


def spacing(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """One ULP of `dtype` at each of the FP64 `values`."""
    exponent_only = values.abs().clamp(tiny(dtype), torch.finfo(torch.float64).max).view(torch.int64) & (0x7FF << 52)
    return exponent_only.view(torch.float64) * (2 * unit(dtype))


def ordinal(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The place of each finite FP64 value among the numbers of `dtype`, counted from zero."""
    if dtype == torch.float64:
        return values.abs().view(torch.int64) * values.sign().long()
    step = spacing(values, dtype)
    binades = (step.log2() - math.log2(2 * unit(dtype) * tiny(dtype))).round()
    return ((binades / (2 * unit(dtype)) + values.abs() / step) * values.sign()).long()


def as_matrix(x: torch.Tensor) -> torch.Tensor:
    """Rows run over all axes but the last."""
    return x.reshape(-1, x.shape[-1] if x.dim() else 1)
