"""Rules of PyPTO's type inference and code generator that several families of ops share.

A rule for one op stands beside that op. All of them apply only to the calls that a kernel writes.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum
from inspect import Parameter
from itertools import islice, starmap
from typing import Any

from harness.core.dtypes import DataType
from harness.ir.nodes import Expr
from harness.ir.op import Unit
from harness.ir.types import TensorType, TileType, show_shape
from harness.ops.operands import kinds_of
from harness.ops.registry import Check, written
from harness.ops.written import Number, Valid, WrittenCall

Numbers = Sequence[Number]
_VARIABLE_KINDS = {"Scalar", "Index", "Indices", "Any"}


def takes_variables(parameter: Parameter) -> bool:
    return not _VARIABLE_KINDS.isdisjoint(kinds_of(parameter.annotation))


def check_call(call: WrittenCall) -> None:
    """Note the compiler's type of the result, and raise `Fault` if the compiler refuses the call."""
    call.infer()
    for check in call.spelling.checks:
        check(call, **call.args)
    _check_arguments(call)
    _check_version(call)


def _check_version(call: WrittenCall) -> None:
    """Whether this version of PyPTO has the op at this level, and each parameter, enumeration, layout and dtype."""
    given = {name: value for name, value in call.args.items() if value is not None}
    names = [call.name, f"pl.{'tensor' if call.tensor_level else 'tile'}.{call.spelling.name}"]
    names += [f"pl.{type(value).__name__}" for value in given.values() if isinstance(value, Enum)]
    names += [f"pl.{each.type.layout.name}" for each in call.operands if isinstance(each.type, TensorType)]
    names += [f"pl.{each.name}" for each in given.values() if isinstance(each, DataType)]
    names += [f"pl.{each.type.dtype.name}" for each in call.operands]
    version, first = call.version, written(call.spelling.op.spellings[0])
    used = [*((name, None) for name in names), *((first, parameter) for parameter in given)]
    if refusal := next(filter(None, starmap(version.refusal, used)), None):
        raise refusal
    as_strings = (each for each in used if each[1] is None or isinstance(given[each[1]], str))
    call.warnings += filter(None, starmap(version.deprecation, as_strings))
    call.warnings += islice(filter(None, starmap(version.doubt, used)), 1)


def _check_arguments(call: WrittenCall) -> None:
    """The rules that hold for every op."""
    spelling, operands = call.spelling, call.operands
    for name, value in call.args.items():
        parameter = spelling.declared.parameters[name]
        kinds = kinds_of(parameter.annotation)
        numbers = [each for each in (value if isinstance(value, list) else [value]) if isinstance(each, Number)]
        is_static = not takes_variables(parameter) and not (call.tensor_level and "Shape" in kinds)
        if is_static and any(each.variable for each in numbers):
            call.fail(
                "syntax.needs-literal",
                f"`{name}` must be a literal or an outer name: the compiler does not look through a variable",
            )
        if "Scalar" in kinds and operands and spelling.op.unit is Unit.VECTOR and numbers:
            _check_scalar_operand(call, numbers[0])
        is_first = name == spelling.op.parameters[0] and "Tile" in kinds
        if is_first and spelling.namespace == "tile" and isinstance(getattr(value, "type", 0), TensorType):
            call.fail("syntax.level", f"works on tiles, not on {value.type}; use pl.{spelling.name}, or pl.load it")


def _check_scalar_operand(call: WrittenCall, scalar: Number) -> None:
    if scalar.variable and scalar.dtype is DataType.INDEX:
        call.fail("dtype.scalar", "a scalar operand cannot be an INDEX variable; use pl.cast(value, pl.INT32)")


def check_scalars(what: str, lhs: Number, rhs: Number) -> str:
    """Why the compiler refuses arithmetic on these, or a comparison; nothing if it does not."""
    if lhs.dtype and rhs.dtype:
        if DataType.BOOL in (lhs.dtype, rhs.dtype):
            return f"{what} does not take a BOOL; use it as a condition, or convert it with pl.cast"
        if lhs.dtype.is_float() != rhs.dtype.is_float():
            cure = "write a literal as the other's kind, such as 2.0, or use pl.cast"
            return f"{what} does not mix {lhs.dtype} and {rhs.dtype}; {cure}"
    return ""


def only(namespaces: str, check: Check) -> Check:
    """`check` for some spellings of an op, such as those in "pl tile"."""

    def restricted(call: WrittenCall, **args: Any) -> None:
        if call.spelling.namespace in namespaces.split():
            check(call, **args)

    return restricted


def lacks(namespace: str, parameters: str) -> Check:
    """For an op whose spelling in `namespace` does not have these parameters."""

    def check(call: WrittenCall, **args: Any) -> None:
        for name in filter(args.__contains__, parameters.split()):
            call.fail("syntax.keyword", f"has no `{name}`, though another spelling of this op has")

    return only(namespace, check)


def scalars_in_order(call: WrittenCall, lhs: Any, rhs: Any, **_: Any) -> None:
    """The compiler takes a scalar only as the second operand, or two scalars of one kind."""
    if not isinstance(lhs, Number):
        return
    if not isinstance(rhs, Number):
        call.fail(
            "syntax.operand-kind",
            "a scalar can only be the second operand",
            cure="Swap them, or use pl.neg or pl.recip, or pl.full",
        )
    if call.name.count(".") > 1 and not call.name.endswith(("min", "max")):
        call.fail("syntax.operand-kind", "needs a tile or a tensor; for scalars use an operator")
    if why := check_scalars("it", lhs, rhs):
        call.fail("dtype.mixed", why)


def takes_two_tiles(call: WrittenCall, rhs: Any, **_: Any) -> None:
    if isinstance(rhs, Number):
        call.fail(
            "syntax.operand-kind", "the second operand must be a tile; a scalar goes with the op whose name has an `s`"
        )


def takes_tile_and_scalar(call: WrittenCall, rhs: Any, **_: Any) -> None:
    if not isinstance(rhs, Number):
        call.fail(
            "syntax.operand-kind", "the second operand must be a scalar; a tile goes with the op whose name has no `s`"
        )


def promoted(first: DataType, second: DataType) -> DataType:
    return max(first, second, key=lambda dtype: (dtype.is_float(), dtype.get_bit()))


def promotes(call: WrittenCall, lhs: Any, rhs: Any, **_: Any) -> None:
    """To the compiler an FP16 tensor times 2.0 is an FP32 tensor, though the card computes it in FP16."""
    if not call.tensor_level or isinstance(lhs, Number):
        return
    if not isinstance(rhs, Number):
        call.gives(dtype=promoted(call.known.of(lhs).dtype, call.known.of(rhs).dtype))
    elif rhs.dtype not in (None, DataType.INDEX) and not call.name.endswith("sub"):
        call.gives(dtype=promoted(call.known.of(lhs).dtype, rhs.expr.type.dtype))


def loads_its_operands(call: WrittenCall, **_: Any) -> None:
    """The compiler loads a whole tensor for such an op only as the kernel starts."""
    for tensor in (each for each in call.operands if isinstance(each.type, TensorType)):
        if tensor in call.rebound and tensor not in call.known.loaded:
            name, line = call.rebound[tensor]
            cure = f"Load it first, as `{name}[{', '.join(':' * len(tensor.type.shape))}]`"
            call.fail(
                "syntax.whole-tensor",
                f"cannot take the whole tensor {name!r} after line {line} assigned to it",
                cure=cure,
            )
        call.known.loaded.add(tensor)


def takes_no_window(call: WrittenCall, **_: Any) -> None:
    if call.in_kernel and call.tensor_level and any(map(call.known.is_window, call.operands)):
        call.fail(
            "syntax.window-operand",
            "takes no pld.DistributedTensor, nor a slice of one; use pl.load, and work on tiles",
        )


def keeps_whole(call: WrittenCall, **_: Any) -> None:
    """The result is wholly valid if the operands are."""
    if hasattr(call.result, "type") and all(map(call.is_whole, call.operands)):
        call.gives(valid=call.result.type.shape)


def stays_flattened(call: WrittenCall, **_: Any) -> None:
    if call.operands and call.operands[0] in call.known.flattened:
        call.known.flattened.add(call.result)


def _keeps_common_valid_shape(call: WrittenCall, **_: Any) -> None:
    """At tensor level, a result keeps a valid shape only if all of its operands have that one."""
    if not call.operands or (not call.tensor_level and call.operands[0].type.shape != call.result.type.shape):
        return
    first, last = (call.valid(each) for each in (call.operands[0], call.operands[-1]))
    if call.tensor_level and call.operands[0].type.shape == call.result.type.shape:
        call.gives(lowered=call.lowered(call.operands[0]))
    if not call.tensor_level:
        call.gives(valid=first, padded=call.known.of(call.operands[0]).padded)
    elif len(call.operands) == 1:
        call.gives(valid=first)
    elif first and last and not (None in first and None in last):
        call.gives(valid=first if first == last else call.result.type.shape)


ELEMENTWISE = loads_its_operands, stays_flattened, _keeps_common_valid_shape


def provably_differ(first: Valid | None, second: Valid | None) -> bool:
    return bool(first and second) and first != second


def known_extents(numbers: Numbers) -> Valid:
    return tuple(each.value for each in numbers)


def may_fold(call: WrittenCall, numbers: Numbers) -> bool:
    return any(call.known.may_fold(each.expr) for each in numbers)


def check_inside(call: WrittenCall, whole: Expr[Any], offsets: Numbers, reach: Valid | None, cure: str = "") -> None:
    """Refuse a window that provably leaves `whole`. An offset that is not known counts as 0."""
    if len(offsets) != len(whole.type.shape) or call.known.is_symbolic(whole):
        return
    for axis, (offset, size) in enumerate(zip(offsets, whole.type.shape, strict=True)):
        least, greatest = -call.known.reaches(offset.expr, -1), call.known.reaches(offset.expr)
        what = f"{getattr(whole, 'name', '')!r}, a {whole.type}".removeprefix("'', ")
        if least < 0:
            call.fail(
                "out-of-bounds.window",
                f"the offset {least} on axis {axis} lies outside {what}",
                values={"axis": axis, "offset": least, "size": size},
            )
        extent = reach[axis] if reach and len(reach) == len(offsets) else None
        values = {"axis": axis, "offset": greatest, "extent": extent, "size": size}
        if size is not None and extent is None and greatest > size:
            call.fail(
                "out-of-bounds.window", f"the offset {greatest} on axis {axis} lies outside {what}", values=values
            )
        if extent and size is not None and greatest + extent > size:
            span = f"{greatest}:{greatest + extent}"
            call.fail(
                "out-of-bounds.window",
                f"the window {span} on axis {axis} reaches outside {what}",
                cure=cure,
                values=values,
            )


def check_valid_shape(call: WrittenCall, valid: Valid, shape: Valid) -> None:
    if any(v is not None and n is not None and not 0 <= v <= n for v, n in zip(valid, shape, strict=False)):
        message = f"the valid shape {show_shape(valid)} does not lie within the shape {show_shape(shape)}"
        call.fail("out-of-bounds.valid-shape", message)


def check_64_bits(call: WrittenCall, numbers: Numbers) -> None:
    for number in numbers:
        if number.dtype and number.dtype.get_bit() < 64:
            call.fail(
                "dtype.scalar", f"takes an INDEX or an INT64 here, not {number.dtype}; use pl.cast(value, pl.INDEX)"
            )


def check_window_read(
    call: WrittenCall, source: Expr[Any], offsets: Numbers, shape: Numbers, valid: Any, clamp: Any
) -> Any:
    """Check a window that is read, and return its valid shape."""
    window, exact = known_extents(shape), isinstance(source.type, TileType)
    wanted = known_extents(valid) if valid else window
    check_valid_shape(call, wanted, window)
    cure = "" if exact else "Give it a `valid_shape`, or `clamp=True`"
    check_inside(call, source, offsets, None if clamp else window if exact else wanted, cure)
    if may_fold(call, valid or ()):
        return None
    held = call.valid(source)
    if held is None or None in window:
        return None if held is None or valid or clamp or not call.is_whole(source) else window
    extents = []
    for offset, want, has, size in zip(offsets, wanted, held, source.type.shape, strict=True):
        if has == size and not clamp:
            extents.append(want)
        elif want is None or has is None or offset.value is None:
            return None
        else:
            extents.append(min(want, max(has - offset.value, 0)))
    return tuple(extents)
