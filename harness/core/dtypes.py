"""Element types. `DataType.FP32` in a spec and `pl.FP32` in a kernel are the same object."""

from __future__ import annotations

from enum import Enum
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


class DataType(Enum):
    """Each member gives its name, its width in bits, and the torch dtype that carries it on the host."""

    _bits: int
    _carrier: str | None

    BOOL = "bool", 8, "bool"
    INT4 = "int4", 4, None
    INT8 = "int8", 8, "int8"
    INT16 = "int16", 16, "int16"
    INT32 = "int32", 32, "int32"
    INT64 = "int64", 64, "int64"
    UINT4 = "uint4", 4, None
    UINT8 = "uint8", 8, "uint8"
    UINT16 = "uint16", 16, "int16"
    UINT32 = "uint32", 32, "int32"
    UINT64 = "uint64", 64, "int64"
    FP4 = "fp4", 4, "float4_e2m1fn_x2"
    FP4E2M1X2 = "fp4e2m1x2", 8, "float4_e2m1fn_x2"  # A pair of FP4 as one element, which is not a number.
    FP4E1M2X2 = "fp4e1m2x2", 8, "uint8"  # Likewise of the other FP4.
    HF4 = "hf4", 4, None
    HF8 = "hf8", 8, None
    FP8E4M3FN = "fp8e4m3fn", 8, "float8_e4m3fn"
    FP8E5M2 = "fp8e5m2", 8, "float8_e5m2"
    FP8E8M0 = "fp8e8m0", 8, "float8_e8m0fnu"
    FP16 = "fp16", 16, "float16"
    BF16 = "bf16", 16, "bfloat16"
    FP32 = "fp32", 32, "float32"
    FP64 = "fp64", 64, "float64"
    INDEX = "index", 64, "int64"
    TASK_ID = "task_id", 64, None

    def __new__(cls, value: str, bits: int = 0, carrier: str | None = None) -> DataType:
        member = object.__new__(cls)
        member._value_, member._bits, member._carrier = value, bits, carrier
        return member

    def __str__(self) -> str:
        return self.name

    @property
    def torch_dtype(self) -> torch.dtype:
        """Unsigned types wider than a byte travel as the signed type with the same bits."""
        import torch

        dtype = getattr(torch, self._carrier or "", None)
        if not isinstance(dtype, torch.dtype):
            raise ValueError(f"torch {torch.__version__} has no dtype that holds {self.name}")
        return dtype

    @classmethod
    @cache
    def from_torch(cls, dtype: torch.dtype) -> DataType:
        for member in cls:
            if f"torch.{member._carrier}" == str(dtype) or f"torch.{member.value}" == str(dtype):
                return member
        raise ValueError(f"no kernel dtype matches {dtype}")

    @classmethod
    def adopt(cls, dtype: object) -> DataType:
        """Our member for a dtype of the real toolchain. Raises ValueError."""
        return cls(str(dtype).replace("bfloat16", "bf16"))

    def passed_as(self, declared: object) -> DataType:
        """Torch has one dtype for FP4 and for its pairs, so a tensor is whichever its parameter declares."""
        return DataType.FP4E2M1X2 if self is DataType.FP4 and declared is DataType.FP4E2M1X2 else self

    def get_bit(self) -> int:
        return self._bits

    def get_byte(self) -> int:
        return -(-self._bits // 8)

    def is_float(self) -> bool:
        return self.name.startswith(("FP", "BF", "HF")) and not self.is_pair()

    def is_pair(self) -> bool:
        return self.name.endswith("X2")

    def is_signed_int(self) -> bool:
        return self.name.startswith("IN")

    def is_unsigned_int(self) -> bool:
        return self.name.startswith("UINT")

    def is_int(self) -> bool:
        return self.is_signed_int() or self.is_unsigned_int()


def raw_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor's elements as one row of bytes. `reshape` would keep the odd stride of a tensor with one element."""
    import torch

    return tensor.detach().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
