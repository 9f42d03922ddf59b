"""Integer expressions as trees, for the model of PyPTO's simplifier in `passes.simplifier`.

A term is an integer, a leaf, or a tuple of an operator and its operands, such as `("%", ("-", i, 1), 4)`. Anything that
is neither an integer nor a tuple is a leaf.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

Term = Any

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
    "negate": operator.neg,
    "convert": int,
}
_TESTS: dict[str, Callable[..., Any]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
    "and": lambda a, b: bool(a and b),
    "or": lambda a, b: bool(a or b),
    "not": operator.not_,
}
TESTS = frozenset(_TESTS)

# The two meanings of the operators: Python's, by which PyPTO simplifies, and that of the C++ which it generates.
FLOORING = _ARITHMETIC | _TESTS
TRUNCATING = FLOORING | {
    "//": lambda a, b: a // b if (a < 0) == (b < 0) else -(-a // b),
    "%": lambda a, b: abs(a) % abs(b) * (-1 if a < 0 else 1),
}


def evaluate(term: Term, values: Mapping[Any, Any], meaning: Mapping[str, Callable[..., Any]]) -> Any:
    if isinstance(term, tuple):
        if len(term) == 3:  # The commonest form is spelt out, for speed.
            return meaning[term[0]](evaluate(term[1], values, meaning), evaluate(term[2], values, meaning))
        return meaning[term[0]](*(evaluate(operand, values, meaning) for operand in term[1:]))
    return term if isinstance(term, int) else values[term]


def leaves(term: Term) -> Iterator[Any]:
    if isinstance(term, tuple):
        for operand in term[1:]:
            yield from leaves(operand)
    elif not isinstance(term, int):
        yield term


def with_leaves(term: Term, others: Mapping[Any, Term]) -> Term:
    if isinstance(term, tuple):
        return (term[0], *(with_leaves(operand, others) for operand in term[1:]))
    return term if isinstance(term, int) else others.get(term, term)


def show(term: Term) -> str:
    """As Python, for a term whose leaves are names."""

    def enclosed(operand: Term) -> str:
        is_infix = isinstance(operand, tuple) and len(operand) == 3 and operand[0] not in ("min", "max")
        return f"({show(operand)})" if is_infix else show(operand)

    match term:
        case ("min" | "max" as name, left, right):
            return f"{name}({show(left)}, {show(right)})"
        case (symbol, left, right):
            return f"{enclosed(left)} {symbol} {enclosed(right)}"
        case ("convert", operand):
            return enclosed(operand)
        case (name, operand):
            return f"{'-' if name == 'negate' else 'not '}{enclosed(operand)}"
    return str(term)
