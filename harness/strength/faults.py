"""The faults that can be made in one IR statement.

Ops are known here only by the words in their names and by the names of their parameters, so a new op gets its faults
without a line in this file. A fault's wording is part of its identity, and so never holds a shape or a value.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

from harness.ir.enums import AtomicType, PadValue
from harness.ir.nodes import Allocate, Apply, Break, Const, Continue, Copy, Expr, For, If, Launch, Part, Plan, Stmt
from harness.ir.types import ScalarType, TileType
from harness.ops.builder import Builder, Site
from harness.ops.memory import unchanged
from harness.ops.operands import bind, constant
from harness.ops.registry import SPELLINGS, Op
from harness.ops.values import Fault
from harness.strength.syntax import op_name, operand_name, written


class Change(NamedTuple):
    words: str
    make: Callable[[Builder], object]  # Adds the statements that take the original's place, or raises `Fault`.
    nth: int = 0


NEGATED = "the condition is negated"
# A word of an op's name, and what it is mistaken for: the first of these that names an op.
_MISTAKES = dict(
    re.findall(
        r"(\w+)>(\S+)",
        """
        add>sub|mul  sub>add  mul>add  div>mul  fmod>div  rem>div  expdif>sub  sin>cos  cos>sin  sum>max  prod>sum
        max>min  min>max  maximum>minimum  minimum>maximum  argmax>argmin  argmin>argmax
        and>or  or>and  xor>or_|or  shl>shr  shr>shl  left>right  right>left  both>either  either>both
        plus>minus  minus>plus  times>plus  power>times  over>times  quotient>remainder  remainder>quotient
        eq>ne  ne>eq  lt>le  le>lt  gt>ge  ge>gt
        """,
    )
)
_ORDERED = "sub div fmod rem shl shr matmul concat sel minus over quotient remainder power shift"
_NEUTRAL = {"add": 0, "sub": 0, "plus": 0, "minus": 0, "shl": 0, "shr": 0, "left": 0, "right": 0, "div": 1, "over": 1}
_POSITIONS = re.compile(r"(\w+_)?offsets?|index(_row|_col)?")
_EXTENTS = re.compile(r"valid_(shape|rows|cols)")
_PADS = {PadValue.zero: PadValue.max, 0: PadValue.max}  # Any other becomes zero.
_HUGE = 1e30  # Stands in for infinity, so that a tenth more would change nothing.


def _word(op: Op, among: Any) -> re.Match[str] | None:
    """Finds `add` in `row_expand_add`, and in `adds`, `addc` and `addsc`."""
    return re.search(rf"(?<![a-z])({'|'.join(among)})(?=(s|c|sc)?(_|$))", op.name)


@cache
def _mistaken(op: Op) -> tuple[str, Op] | None:
    if found := _word(op, _MISTAKES):
        for other in _MISTAKES[found[0]].split("|"):
            name = op.name[: found.start()] + other + op.name[found.end() :]
            for namespace in (spelling.split(".")[0] for spelling in op.spellings):
                if spelling := SPELLINGS.get(f"{namespace}.{name}"):
                    return found[0], spelling.op
    return None


def _rebuild(stmt: Apply, op: Op, changed: dict[str, Any], builder: Builder) -> None:
    """By the op's own rule. The new statement assigns the variables of the old one."""
    args = {name: value for name, value in (stmt.args | changed).items() if name in op.signature.parameters}
    site = Site(builder, op, op.name, stmt.loc, stmt.tensor_level, stmt.results[0].type if stmt.results else None)
    site.build(bind(op.name, op.signature, (), args))
    made = builder.body[-1] if builder.body else None
    if not isinstance(made, Apply) or [each.type for each in made.results] != [each.type for each in stmt.results]:
        raise Fault("dtype", "its result would have another type")
    made.results = stmt.results


def _bypass(stmt: Apply, operand: Expr[Any], builder: Builder) -> None:
    type = stmt.results[0].type
    if getattr(type, "shape", None) != getattr(operand.type, "shape", None):
        raise Fault("dtype", "its result would have another shape")
    builder.body.append(replace(stmt, plan=Plan(type, unchanged, [operand], alias=stmt.plan.alias)))


def _nothing(builder: Builder) -> None:
    pass


def _instead(stmt: Stmt, **changed: Any) -> Callable[[Builder], object]:
    return lambda builder: builder.body.append(replace(stmt, **changed))


def _with(items: Any, position: int, item: Any) -> Any:
    return type(items)([*items[:position], item, *items[position + 1 :]])


def _other_number(value: Any) -> tuple[str, Any]:
    if isinstance(value, bool):
        return "is negated", not value
    if isinstance(value, int) or value == 0:
        return "is 1 more", value + 1
    return ("becomes 0", 0.0) if abs(value) >= _HUGE else ("is 10% larger", value * 1.1)


def _other_constant(value: object) -> tuple[str, Const] | None:
    if not isinstance(value, Const) or value.value is None:
        return None
    words, number = _other_number(value.value)
    return words, Const(value.type, number)


def _other_op(stmt: Apply) -> Iterator[Change]:
    if mistaken := _mistaken(stmt.op):
        word, other = mistaken
        literal = written(stmt, "rhs") if "rhs" in stmt.args else None
        if not (isinstance(literal, ast.Constant) and word in _NEUTRAL and literal.value == _NEUTRAL[word]):
            yield Change(f"{op_name(stmt.op.name)} becomes {op_name(other.name)}", partial(_rebuild, stmt, other, {}))


def _swapped_operands(stmt: Apply) -> Iterator[Change]:
    if not _word(stmt.op, _ORDERED.split()) or "expand" in stmt.op.name:
        return
    for first, second in ("lhs", "rhs"), ("src0", "src1"):
        a, b = stmt.args.get(first), stmt.args.get(second)
        if isinstance(a, Expr) and isinstance(b, Expr) and a is not b and type(a.type) is type(b.type):
            words = f"the operands of {op_name(stmt.op.name)} are swapped"
            yield Change(words, partial(_rebuild, stmt, stmt.op, {first: b, second: a}))


def _dropped(stmt: Apply) -> Iterator[Change]:
    name, operands = stmt.op.name, [value for value in stmt.args.values() if isinstance(value, Expr)]
    if stmt.plan.writes and not stmt.results:
        yield Change("the store is dropped", _nothing)
    elif len(stmt.results) == 1 and operands and operands[0].type.dtype is stmt.results[0].type.dtype:
        same_shape = getattr(operands[0].type, "shape", None) == getattr(stmt.results[0].type, "shape", None)
        computes = stmt.op.dtypes and list(stmt.plan.inputs) == operands[:1] and not _mistaken(stmt.op) and same_shape
        if computes or stmt.op.updates or name == "negate" or name.startswith("transpose"):
            yield Change(f"{op_name(name)} is left out", partial(_bypass, stmt, operands[0]))


def _shifted(stmt: Apply, name: str, axis: int | None, by: int, builder: Builder) -> None:
    value = stmt.args[name]
    moved = builder.call(stmt.loc, "ir.plus", value if axis is None else value[axis], by)
    _rebuild(stmt, stmt.op, {name: moved if axis is None else _with(value, axis, moved)}, builder)


def _shifts(stmt: Apply, name: str, by: int) -> Iterator[Change]:
    value, way = stmt.args[name], "1 more" if by > 0 else "1 less"
    if isinstance(value, Expr) and isinstance(value.type, ScalarType):
        yield Change(f"{operand_name(stmt, name)} is {way}", partial(_shifted, stmt, name, None, by))
    elif isinstance(value, tuple):
        # An offset of 0 mostly belongs to a whole axis, where a shift only leaves the tensor and pads the score.
        for axis in [axis for axis, each in enumerate(value) if constant(each) != 0] or [0]:
            what = "offset" if by > 0 else "valid extent"
            yield Change(f"the {what} on axis {axis} is {way}", partial(_shifted, stmt, name, axis, by))


def _other_argument(stmt: Apply, name: str, value: Any) -> tuple[str, Any] | None:
    if name == "init_cond" and value is None:
        return "the accumulator is overwritten", True
    if other := _other_constant(value):
        return f"{operand_name(stmt, name)} {other[0]}", other[1]
    if name in ("descending", "upper"):
        return f"`{name}` is negated", not value
    if name == "atomic" and value is AtomicType.Add:
        return "the atomic add becomes a plain store", AtomicType.None_
    if name == "pad_value" and value not in (None, PadValue.null):
        pad = _PADS.get(value, PadValue.zero)
        return f"the padding becomes PadValue.{pad.name}", pad
    if name == "cmp_type" and value in range(6):
        names = "eq", "ne", "lt", "le", "gt", "ge"
        return f"{op_name(names[value])} becomes {op_name(names[value ^ 1])}", value ^ 1
    # Between floats, another mode is off by one step at most, which a sound tolerance must allow.
    if name == "mode" and stmt.op.name == "cast" and stmt.results[0].type.dtype.is_int():
        source, mode = stmt.args["input"].type, "round" if value in ("trunc", 5) else "trunc"
        return (
            (f"the mode becomes {mode!r}", mode) if isinstance(source, TileType) and source.dtype.is_float() else None
        )
    return None


def _arguments(stmt: Apply) -> Iterator[Change]:
    for name, value in stmt.args.items():
        if _POSITIONS.fullmatch(name) or _EXTENTS.fullmatch(name):
            yield from _shifts(stmt, name, 1 if _POSITIONS.fullmatch(name) else -1)
        elif other := _other_argument(stmt, name, value):
            yield Change(other[0], partial(_rebuild, stmt, stmt.op, {name: other[1]}))


def _is_users(stmt: Apply) -> bool:
    """Not a load, a store, a check or the arithmetic on an offset that the front end writes of its own accord."""
    if not stmt.op.spellings[0].startswith("ir.") or stmt.op.name == "transposed":
        return True
    node = getattr(stmt.loc, "node", None)
    operator = isinstance(node, ast.BinOp | ast.UnaryOp | ast.BoolOp | ast.Compare | ast.AugAssign)
    named = isinstance(node, ast.Call) and getattr(node.func, "attr", None) in ("add", "sub", "mul", "div")
    return (operator or named) and all(isinstance(each.type, ScalarType) for each in stmt.results)


def _of_op(stmt: Apply) -> Iterator[Change]:
    if _is_users(stmt) and (stmt.results or stmt.plan.writes):
        for kind in (_other_op, _swapped_operands, _dropped, _arguments):
            yield from kind(stmt)


def _of_loop(stmt: For) -> Iterator[Change]:
    def shorten(position: int, operator: str, builder: Builder) -> None:
        bound = builder.call(stmt.loc, operator, stmt.bounds[position], stmt.bounds[2])
        builder.body.append(replace(stmt, bounds=_with(stmt.bounds, position, bound)))

    yield Change("the first round is skipped", partial(shorten, 0, "ir.plus"))
    yield Change("the last round is skipped", partial(shorten, 1, "ir.minus"))


def _of_launch(stmt: Launch) -> Iterator[Change]:
    def fewer(builder: Builder) -> None:
        builder.body.append(replace(stmt, blocks=builder.call(stmt.loc, "ir.minus", stmt.blocks, 1)))

    if stmt.blocks is not None:
        yield Change("the last block is not launched", fewer)
    for dep in dict.fromkeys(dep for dep in stmt.deps if not isinstance(dep, Const)):
        name = f"on `{name}`" if (name := getattr(dep, "name", "")) else f"number {stmt.deps.index(dep) + 1}"
        rest = [other for other in stmt.deps if other is not dep]
        yield Change(f"the dependency {name} is dropped", _instead(stmt, deps=rest))
    for index, part in enumerate(stmt.parts):
        for position, (param, argument) in enumerate(zip(part.kernel.params, part.args, strict=True)):
            if other := _other_constant(argument):
                parts = _with(stmt.parts, index, Part(part.kernel, _with(part.args, position, other[1])))
                yield Change(f"the argument `{param.var.name}` {other[0]}", _instead(stmt, parts=parts), index)


def _of_copy(stmt: Copy) -> Iterator[Change]:
    for position, (target, value) in enumerate(zip(stmt.targets, stmt.values, strict=True)):
        if other := _other_constant(value):
            make = _instead(stmt, values=_with(stmt.values, position, other[1]))
            yield Change(f"a constant assigned to `{target.name}` {other[0]}", make, target.merges.index(value))


def changes(stmt: Stmt) -> Iterator[Change]:
    node = getattr(stmt.loc, "node", None)
    match stmt:
        case Apply():
            yield from _of_op(stmt)
        case If() if not isinstance(node, ast.If):  # The test of a loop. For an `if`, see `mutants.negations`.
            yield Change(NEGATED, _instead(stmt, then=stmt.otherwise, otherwise=stmt.then))
        case For():
            yield from _of_loop(stmt)
        case Launch():
            yield from _of_launch(stmt)
        case Copy():
            yield from _of_copy(stmt)
        case Allocate(fill=fill) if fill is not None:
            yield Change("the tensor is not filled", _instead(stmt, fill=None))
        case Break() | Continue() if isinstance(node, ast.Break | ast.Continue):
            yield Change("it is left out", _nothing)
