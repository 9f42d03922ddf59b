"""Branches and loops. A name that they rebind, and that is needed later, goes through a merge variable."""

from __future__ import annotations

import ast
from collections.abc import Callable
from copy import copy
from dataclasses import replace
from typing import Any

from harness.core.dtypes import DataType
from harness.core.finding import Fault
from harness.ir.enums import ForKind, MemorySpace
from harness.ir.nodes import Body, Break, Const, Continue, Copy, Expr, For, If, Stmt, Var, While
from harness.ir.types import INDEX, ScalarType, TensorType, TileType
from harness.language import expressions, miscompiles, refusals, statements
from harness.language.frame import CompileUnit, Frame, Keyword, OpenLoop, Unusable, keyword
from harness.language.syntax import assigned, called
from harness.ops.operands import Index, Scalar, constant, describe, literal

MAX_UNROLLED = 1024
_ABSENT: Any = object()


def _agree(a: Any, b: Any) -> bool:
    """Whether one variable can hold values of both types."""
    if isinstance(a, ScalarType) and isinstance(b, ScalarType):
        return a.dtype.is_float() == b.dtype.is_float() and (a.dtype is DataType.TASK_ID) == (
            b.dtype is DataType.TASK_ID
        )
    if isinstance(a, TensorType | TileType) and isinstance(b, TensorType | TileType):
        fits = len(a.shape) == len(b.shape) and all(None in (m, n) or m == n for m, n in zip(a.shape, b.shape))  # noqa: B905
        return fits and a.dtype is b.dtype
    return bool(a == b)


def _joined(a: Any, b: Any) -> Any:
    """The type of a variable that holds both: on chip if either is, and an accumulator if either is."""
    outranks = isinstance(b, TileType) and (isinstance(a, TensorType) or b.space is MemorySpace.Acc != a.space)
    return b if outranks else a


def _copy(frame: Frame, node: ast.stmt, pairs: list[tuple[Var, Expr[Any]]]) -> None:
    values = []
    for target, value in pairs:
        loads = isinstance(target.type, TileType) and isinstance(value.type, TensorType)
        values.append(frame.call(node, "ir.on_chip", value) if loads else value)
        if loads:
            frame.note(target.name, values[-1], "assigned")
        frame.note(target.name, target, "merged")
    if pairs:
        frame.emit(Copy(frame.loc(node), tuple(target for target, _ in pairs), tuple(values)))


def _condition(frame: Frame, node: ast.expr) -> Any:
    refusals.condition(frame, node, test := constant(expressions.evaluate(frame, node)))
    if isinstance(test, Expr) and not isinstance(test.type, ScalarType):
        raise Fault(
            "syntax.condition", f"a condition is a scalar, not {test.type}; choose element by element with pl.sel"
        )
    return test


def _arm(frame: Frame, node: ast.If, taken: bool) -> bool:
    frame.mark(node, taken)
    negated = frame.unit.negated is not None and frame.unit.negated == frame.statement
    return statements.block(frame, node.body if taken != negated else node.orelse)


def _check_dead_arm(frame: Frame, node: ast.If, arm: list[ast.stmt]) -> None:
    """The real parser also reads an arm that a constant rules out, so its calls and variables must be right too.

    It is read once, into a unit that is thrown away. Its other faults are not reported, as it never runs.
    """
    unit = frame.unit
    if not (arm and unit.strict) or frame.inlined or unit.host or node in unit.dead_arms:
        return
    unit.dead_arms.add(node)
    scratch = copy(frame)
    scratch.builder = replace(frame.builder, findings=[], body=[])
    scratch.unit = CompileUnit(scratch.builder, calling=[*unit.calling], manual=unit.manual, forms=unit.forms)
    scratch.unit.quiet, scratch.unit.in_graph = unit.quiet, unit.in_graph
    scratch.unit.known, scratch.unit.dead_arms = unit.known, unit.dead_arms
    scratch.names, scratch.rebound, scratch.attrs, scratch.slots = dict(frame.names), dict(frame.rebound), {}, {}
    scratch.loop, scratch.on_return, scratch.parser_faults = None, None, []
    statements.block(scratch, arm)
    for place, fault in scratch.parser_faults:
        frame.report(place, fault)


def branch(frame: Frame, node: ast.If) -> bool:
    test = _condition(frame, node.test)
    if not isinstance(test, Expr):
        with frame.within(yields_to=None):
            if not test:
                _check_dead_arm(frame, node, node.body)
            leaves = _arm(frame, node, bool(test))
            if test and not leaves:
                _check_dead_arm(frame, node, node.orelse)
            return leaves
    miscompiles.check_test(frame, node, test)
    blocks: list[list[Stmt]] = [[], []]
    arms: list[dict[str, Any]] = []  # The names at the end of each arm that does not leave.
    known = frame.known  # The test may rule out any value of an index.
    unrolled, starts, known.unrolled, known.starts = known.unrolled, known.starts, {}, {}
    for taken, body in zip((True, False), blocks, strict=True):
        arm = frame.within(names=dict(frame.names), rebound=dict(frame.rebound), yields_to=None, conditional=True)
        with arm, frame.builder.block(into=body):
            if not _arm(frame, node, taken):
                arms.append(frame.names)
    known.unrolled, known.starts = unrolled, starts
    if len(arms) < 2:
        frame.names.update(*arms)
    else:
        copies: tuple[list[Any], list[Any]] = [], []
        for name in assigned(node.body[-1:]) if _is_call_of(node.body[-1], "yield_") else ():
            refusals.merged(frame, node, f"what the two arms yield as {name!r}", *(each.get(name) for each in arms))
        for name in sorted(frame.live.after[node]):
            values = [names.get(name, _ABSENT) for names in arms]
            if values[0] is not _ABSENT or values[1] is not _ABSENT:
                frame.names[name] = _merge(name, values, copies)
        for body, pairs in zip(blocks, copies, strict=True):
            with frame.builder.block(into=body):
                _copy(frame, node, pairs)
    frame.emit(If(frame.loc(node), test, tuple(blocks[0]), tuple(blocks[1])))
    return not arms


def _merge(name: str, values: list[Any], copies: tuple[list[Any], list[Any]]) -> Any:
    present = [value for value in values if value is not _ABSENT]
    first, last = literal(present[0]), literal(present[-1])
    if values[0] is values[1] or (len(present) == 1 and not isinstance(first, Const)):
        return present[0]
    if isinstance(first, Unusable) or isinstance(last, Unusable):
        return first if isinstance(first, Unusable) else last
    if isinstance(first, tuple) and isinstance(last, tuple) and len(first) == len(last):
        return tuple(_merge(name, list(pair), copies) for pair in zip(first, last, strict=True))
    if not (isinstance(first, Expr) and isinstance(last, Expr) and _agree(first.type, last.type)):
        differ = f"is {describe(first)} after one arm of a branch, and {describe(last)} after the other"
        return first if first == last else Unusable(differ, "dtype.merged-type")
    merged = Var(_joined(first.type, last.type), name)
    for value, pairs in zip(values, copies, strict=True):
        if value is not _ABSENT:
            pairs.append((merged, literal(value)))
    return merged


def _next_iteration(frame: Frame, node: ast.stmt, loop: OpenLoop) -> None:
    """Hand the carried values on, to the next iteration or to what follows the loop."""
    values = {name: frame.names.get(name) for name in loop.carried}
    if loop.yielded:
        values.update(zip(loop.declared, loop.yielded[1], strict=True))
        for name in loop.declared:
            refusals.merged(frame, node, f"{name!r} and what is yielded for it", loop.carried[name], values[name])
    pairs = []
    for name, var in loop.carried.items():
        value = literal(values[name])
        if isinstance(value, Unusable):
            if value.reason:
                raise Fault(value.code, f"{name!r} {value.reason}")
        elif not (isinstance(value, Expr) and _agree(var.type, value.type)):
            raise Fault(
                "dtype.carried-type",
                f"{name!r} enters the loop as {var.type}, and goes round as {describe(value)}",
                cure="Start it with the shape and dtype that it has later, or give the new value another name",
            )
        elif _joined(var.type, value.type) is not var.type:
            loop.retyped[name] = value.type
        else:
            pairs.append((var, value))
    for name, escaped in loop.escaping.items():
        value = frame.names.get(name)
        if isinstance(value, Expr):
            loop.escaping[name] = escaped = escaped or Var(value.type, name)
            pairs.append((escaped, value))
    _copy(frame, node, pairs)


def _loop(
    frame: Frame,
    node: ast.For | ast.While,
    seeds: dict[str, Any],
    make: Callable[[Body], Stmt],
    enter: Callable[[], None],
    retyped: dict[str, Any] | None = None,
) -> None:
    """Read a loop. `seeds` are its `init_values`, and `enter` starts each iteration.

    If the body moves a carried value on chip, the loop is read again with that value's new type in `retyped`.
    """
    before, start = dict(frame.names), len(frame.builder.body)
    yields = [each for each in node.body if seeds and _is_call_of(each, "yield_")]
    index = assigned([ast.Expr(node.target)]) if isinstance(node, ast.For) else frozenset()
    changed = assigned([each for each in node.body if each not in yields]) - index
    carried = {name: before[name] for name in sorted(changed & frame.live.around[node]) if name in before}
    initial = {name: literal(value) for name, value in {**seeds, **carried}.items()}
    fixed = {name: initial.pop(name) for name in carried if not isinstance(initial[name], Expr)}
    if not all(isinstance(value, Expr) for value in initial.values()):
        raise Fault(
            "syntax.init-values",
            f"`init_values` are scalars, tensors, tiles or arrays, not {describe([*seeds.values()])}",
        )
    variables = {name: Var((retyped or {}).get(name, value.type), name) for name, value in initial.items()}
    _copy(frame, node, [(variables[name], value) for name, value in initial.items()])
    loop = OpenLoop(variables, list(seeds), dict.fromkeys(sorted(changed & frame.live.after[node] - before.keys())))
    frame.names.update(variables)
    inside = frame.within(loop=loop, yields_to=loop, conditional=True, rebound=dict(frame.rebound))
    with inside, frame.builder.block() as body:
        enter()
        if not statements.block(frame, node.body):
            _next_iteration(frame, node, loop)
    if loop.retyped and retyped is None:
        del frame.builder.body[start:]
        frame.names.clear()
        frame.names.update(before)
        return _loop(frame, node, seeds, make, enter, loop.retyped)
    if loop.retyped:
        raise Fault(
            "unsupported.carried-memory",
            f"{', '.join(loop.retyped)}: this value keeps changing its place around the loop",
        )
    frame.emit(make(tuple(body)))
    for name, value in fixed.items():
        if not isinstance(value, Unusable) and frame.names.get(name) != value:
            raise Fault(
                "syntax.constant-changed",
                f"{name!r} is {describe(value)} at compile time, so a loop cannot change it",
                cure="Give the new value another name",
            )
    frame.names.update({**variables, **{name: var for name, var in loop.escaping.items() if var}})
    if loop.yielded and loop.yielded[0]:
        results = tuple(variables[name] for name in seeds)
        statements.assign(frame, loop.yielded[0], results if len(results) > 1 else results[0])
    return None


def _is_call_of(node: ast.stmt, name: str) -> bool:
    return called(getattr(node, "value", None)) == name


def _seeds(names: ast.expr, init_values: Any) -> dict[str, Any]:
    items = names.elts if isinstance(names, ast.Tuple | ast.List) else [names]
    if not isinstance(init_values, list | tuple) or len(items) != len(init_values):
        raise Fault("syntax.init-values", f"`{ast.unparse(names)}` needs a tuple of {len(items)} `init_values`")
    if not all(isinstance(item, ast.Name) for item in items):
        raise Fault(
            "syntax.init-values", "carried values take plain names: `for i, (a, b) in pl.range(n, init_values=(x, y))`"
        )
    return {ast.unparse(item): value for item, value in zip(items, init_values, strict=True)}


def _counted(
    frame: Frame, node: ast.For, kind: ForKind, bounds: tuple[Any, ...], init_values: Any, stages: int
) -> None:
    first, second, step = bounds
    limits = (literal(0), first, step) if second is None else bounds
    target, seeds = node.target, {}
    if init_values is not None:
        if not (isinstance(target, ast.Tuple) and len(target.elts) == 2):
            raise Fault("syntax.init-values", "with `init_values`, write `for i, (a, b) in ...`")
        seeds = _seeds(target.elts[1], init_values)
        target = target.elts[0]
    if not isinstance(target, ast.Name):
        raise Fault("syntax.loop-index", "a loop has one index; to carry values as well, give it `init_values`")
    if kind in (ForKind.Parallel, ForKind.Unroll) and _jumps(node.body):
        raise Fault("syntax.jump", f"pl.{kind.name.lower()} cannot hold `break` or `continue`; use pl.range")
    index, name = Var(INDEX, target.id), target.id
    loc = frame.loc(node)
    _check_bounds(frame, node, kind, index, limits)
    _loop(frame, node, seeds, lambda body: For(loc, index, limits, body, kind, stages), lambda: frame.bind(name, index))


def _check_bounds(frame: Frame, node: ast.For, kind: ForKind, index: Var, limits: tuple[Any, ...]) -> None:
    """Refuse the bounds that the real compiler does, and note what it can prove of the index."""
    start, stop, step = (each.value if isinstance(each, Const) else None for each in limits)
    if start is not None and step is not None and step > 0 and (stop is None or start < stop):
        frame.known.starts[index] = start
    if any(isinstance(each, Const) and each.type != INDEX for each in limits):
        frame.unsure.add(index.name)  # The index takes the dtype of its bounds.
    if kind is ForKind.Unroll and start is not None and stop is not None and step:
        taken = frame.known.unrolled[index] = range(start, stop, step)
        frame.known.copied.add(index)
        if taken[MAX_UNROLLED:]:
            frame.refuse(node, "syntax.unroll-count", f"pl.unroll makes at most {MAX_UNROLLED} copies; use pl.range")
    elif step == 0 and kind is ForKind.Unroll:
        frame.refuse(
            node,
            "syntax.loop-step",
            "the step of this loop is zero, so it would never end",
            cure="Give it a positive step",
        )
    elif step is not None and step <= 0 and frame.builder.in_kernel:
        frame.refuse(
            node, "syntax.loop-step", f"a loop in a kernel must count upward, not by {step}; subtract its index"
        )
    elif step is None and kind is ForKind.Pipeline:
        frame.refuse(node, "syntax.loop-step", "the step of pl.pipeline must be a constant")


def _jumps(body: list[ast.stmt]) -> bool:
    inner = (_jumps([*each.body, *getattr(each, "orelse", [])]) for each in body if isinstance(each, ast.If | ast.With))
    return any(isinstance(each, ast.Break | ast.Continue) for each in body) or any(inner)


def _plain_loop(spelling: str, kind: ForKind, says: str) -> Keyword:
    @keyword(spelling, ast.For, says=says)
    def handler(
        frame: Frame,
        node: ast.For,
        start: Index,
        stop: Index | None = None,
        step: Index = 1,  # type: ignore[assignment]
        *,
        init_values: Any = None,
        attrs: Any = None,
    ) -> None:
        if kind is ForKind.Unroll and init_values is not None:
            raise Fault("syntax.init-values", "pl.unroll takes no `init_values`; use pl.range")
        _counted(frame, node, kind, (start, stop, step), init_values, 1)

    return handler


range_ = _plain_loop("pl.range", ForKind.Sequential, "A loop whose rounds run in order.")
parallel = _plain_loop("pl.parallel", ForKind.Parallel, "A loop whose rounds do not depend on each other.")
unroll = _plain_loop("pl.unroll", ForKind.Unroll, "A loop with constant bounds, which the compiler writes out.")


@keyword("pl.pipeline", ast.For)
def pipeline(
    frame: Frame,
    node: ast.For,
    start: Index,
    stop: Index | None = None,
    step: Index = 1,  # type: ignore[assignment]
    *,
    stage: int,
    init_values: Any = None,
    attrs: Any = None,
) -> None:
    """A loop whose rounds overlap, `stage` at a time, each with buffers of its own."""
    if stage < 1:
        raise Fault("syntax.pipeline-stage", f"pl.pipeline needs a `stage` of 1 or more, not {stage}")
    _counted(frame, node, ForKind.Pipeline, (start, stop, step), init_values, stage)


def _leave_unless(frame: Frame, node: ast.expr | ast.stmt, test: Any) -> None:
    frame.emit(If(frame.loc(node), literal(test), (), (Break(frame.loc(node)),)))


def while_statement(frame: Frame, node: ast.While) -> None:
    def enter() -> None:
        _leave_unless(frame, node, _condition(frame, node.test))

    _loop(frame, node, {}, lambda body: While(frame.loc(node), body), enter)


@keyword("pl.while_", ast.For)
def while_(frame: Frame, node: ast.For, *, init_values: Any) -> None:
    """A loop that carries `init_values`, and whose body starts with `pl.cond`."""
    if not _is_call_of(node.body[0], "cond"):
        raise Fault("syntax.while-condition", "the body of pl.while_ must start with pl.cond(...)")
    _loop(frame, node, _seeds(node.target, init_values), lambda body: While(frame.loc(node), body), lambda: None)


@keyword("pl.cond", ast.Call)
def cond(frame: Frame, node: ast.Call, condition: Scalar) -> None:
    """Ends the `pl.while_` loop unless the condition holds."""
    if frame.yields_to is None:
        raise Fault("syntax.while-condition", "pl.cond belongs at the start of the body of pl.while_")
    _leave_unless(frame, node, condition)


@keyword("pl.yield_", ast.Call)
def yield_(frame: Frame, node: ast.Call, *values: Any) -> Any:
    """Hands values to the next round of a loop, or out of a branch.

    In a branch it only names values. At the level of a loop with `init_values` it also carries them.
    """
    loop = frame.yields_to
    if loop and loop.declared:
        if len(values) != len(loop.declared):
            raise Fault(
                "syntax.yield", f"the loop carries {len(loop.declared)} value(s), and this yields {len(values)}"
            )
        loop.yielded = None, values
    return values[0] if len(values) == 1 else values


def jump(frame: Frame, node: ast.Break | ast.Continue) -> None:
    if frame.loop is None:
        raise Fault(
            "syntax.jump",
            "`break` and `continue` cannot leave the body of pl.at, pl.spmd or pl.split_aiv",
            cure="Put the rest of that body under an `if`",
        )
    _next_iteration(frame, node, frame.loop)
    frame.emit((Break if isinstance(node, ast.Break) else Continue)(frame.loc(node)))
