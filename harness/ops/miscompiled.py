"""The ops with which a program runs as it is compiled: see `passes.miscompiles` and `passes.shared_buffers`."""

from __future__ import annotations

from typing import Any

import numpy as np

from harness.card.machine import Machine
from harness.card.values import Partial, Poison, TileValue, settle, track
from harness.core.dtypes import DataType
from harness.core.finding import Finding
from harness.ir.nodes import Loc
from harness.ir.op import Unit
from harness.ir.terms import FLOORING, TRUNCATING, Term, evaluate, leaves, show
from harness.ops.builder import Site
from harness.ops.plan import Plan
from harness.ops.registry import Family
from harness.ops.scalars import converter

op = Family("Scalars")


@op("ir.as_compiled", unit=Unit.CONTROL)
def as_compiled(site: Site, value: Any, operands: Any, names: Any, written: Any, forms: Any, obeys: bool) -> Plan:
    """`value` is that of the term `written`, whose leaves are `names`, and `operands` has a value for each of those.

    Each of `forms` is a term that the compiler makes of it, after the indices of `pl.unroll` for which it does so.
    Where the compiled term has Python's value, that is the result. Where it has a third value, the op reports that,
    and gives `value` unless it `obeys` the compiler.
    """
    fit, loc = converter(value.type.dtype), site.loc
    unrolled, by_indices = [name for name, _ in forms[0][0]], dict(forms)
    indices = [name for name, operand in zip(names, operands, strict=True) if operand.type.dtype is DataType.INDEX]

    def run(machine: Machine, ours: Any, values: tuple[Any, ...]) -> Any:
        if type(ours) is Poison or Poison in map(type, values):
            return ours
        named = dict(zip(names, values, strict=True))
        compiled = by_indices.get(tuple((name, named[name]) for name in unrolled))
        try:
            if compiled is None or (theirs := fit(evaluate(compiled, named, TRUNCATING))) == ours:
                return ours
            meant = fit(evaluate(written, named, FLOORING))
        except ZeroDivisionError:
            return ours
        if theirs == meant or obeys:
            return theirs
        negative = [name for name in indices if named[name] < 0 and fit(evaluate(compiled, named, FLOORING)) != meant]
        machine.report(_finding(loc, written, compiled, named, negative, (meant, theirs)))
        return ours

    return Plan(value.type, run, (value, operands), machine=True)


def _finding(
    loc: Loc, written: Term, compiled: Term, values: dict[str, int], negative: list[str], results: tuple[int, int]
) -> Finding:
    where = ", ".join(f"{name} = {values[name]}" for name in dict.fromkeys(leaves(written)))
    change = f"compiles `{show(written)}` as `{show(compiled)}`" if compiled != written else f"keeps `{show(written)}`"
    effect = f"For {where} that gives {results[1]} instead of {results[0]}, which changes this run's result"
    details = {"written": show(written), "compiled": show(compiled), "operands": values}
    if negative:
        code, problem = "miscompile.negative-index", f"takes the INDEX variable {negative[0]!r} never to be negative"
        cure = f"Keep {negative[0]!r} from going below zero, or make it a signed integer with `pl.cast(..., pl.INT32)`"
    else:
        code, problem = (
            "miscompile.floor-division",
            "simplifies `//` and `%` as if they floored, though its code truncates",
        )
        cure = "Make the dividend non-negative, and assign it to a name of its own before you divide"
    return loc.finding(code, f"PyPTO {problem}, and {change}. {effect}", cure=cure, values=details, recoverable=True)


@op("ir.overwritten", unit=Unit.MEMORY)
def overwritten(site: Site, buffer: Any, tile: Any) -> Plan:
    """A row of bytes, with those of `tile` written at its start."""

    def run(old: TileValue, value: TileValue) -> TileValue:
        old, value = track(old), track(value)
        data, undef, written = old.data.copy(), old.undef.copy(), value.data.flatten().view(np.uint8)
        data[0, : written.size], undef[0, : written.size] = written, value.undef.repeat(value.data.itemsize)
        return Partial(data, data.shape, undef)

    return Plan(buffer.type, run, [buffer, tile])


@op("ir.reread", unit=Unit.MEMORY)
def reread(site: Site, buffer: Any, tile: Any) -> Plan:
    """The start of a row of bytes, with the dtype, the shape and the valid region of `tile`."""

    def run(held: TileValue, value: TileValue) -> TileValue:
        held, like = track(held), track(value)
        data, undef = (each[0, : like.data.nbytes].copy() for each in (held.data, held.undef))
        shape = like.data.shape
        return settle(data.view(like.data.dtype).reshape(shape), like.valid, undef.reshape(*shape, -1).max(-1))

    return Plan(tile.type, run, [buffer, tile])
