"""What ptoas 0.57 refuses of an op, though the card has it. Each op declares its own, for `checks.assembler`."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from harness.ir.op import Op
from harness.ir.types import TileType

UNSIGNED, WIDE = "UINT8 UINT16 UINT32", "INT64 UINT64"

Refusal = tuple[str, str]  # What the assembler does not take, and the cure.


class AssembledCall(NamedTuple):
    """One call that takes tiles, as the rules of `Limits` see it."""

    op: Op
    instruction: Op  # What the compiler makes of it: `mul` is `muls` with a scalar, and `row_expand_mul` with a column.
    arch: str
    tile: TileType  # Its first operand.
    result: TileType | None


class Limits(NamedTuple):
    """The dtypes are those of the op as an instruction, so a call of `mul` with a scalar is held to those of `muls`."""

    a2a3: str = ""  # The dtypes that the first tile cannot have there.
    a5: str = ""
    cure: str = ""  # For those dtypes. By default, to compute in FP32 or INT32.
    takes_64_bits: bool = False  # Other ops that work in place do not.
    # These three hold for the op that the kernel calls, whichever instruction it becomes.
    instead: str = ""  # If the assembler does not have the op at all, the cure.
    dtype_rule: Callable[[AssembledCall], Refusal | None] | None = None
    shape_rule: Callable[[AssembledCall], Refusal | None] | None = None  # It is asked only of tiles in Vec.


NO_LIMITS = Limits()


def is_column(tile: TileType | None) -> bool:
    """The compiler lays a tile of one column out by columns, and most instructions take only rows."""
    return tile is not None and len(tile.shape) == 2 and tile.shape[0] > 1 == tile.shape[1]


def takes_no_column(call: AssembledCall) -> Refusal | None:
    if is_column(call.tile):
        cure = "Reshape it to one row, or use the op for two tiles of one shape"
        return f"`{call.op.name}` of a tile with one column", cure
    return None
