"""The one table of ops. The `pl` namespace, the front end, the checks and the op table in the docs all read it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from harness.core.dtypes import DataType

Rule = TypeVar("Rule", bound=Callable[..., Any])
Dtypes = Mapping[str, frozenset[DataType]]


def dtypes(a2a3: str, a5: str = "") -> Dtypes:
    """The dtypes that an op takes on a2a3, and those that a5 adds."""
    return {
        "a2a3": frozenset(DataType[name] for name in a2a3.split()),
        "a5": frozenset(DataType[name] for name in f"{a2a3} {a5}".split()),
    }


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    spellings: tuple[str, ...]
    rule: Callable[..., Any]
    dtypes: Dtypes | None
    keywords: Mapping[str, str]
    updates: bool
    in_place: bool

    @cached_property
    def signature(self) -> inspect.Signature:
        _site, *parameters = inspect.signature(self.rule).parameters.values()
        return inspect.Signature(parameters)

    @cached_property
    def levels(self) -> frozenset[str]:
        """Which of "tile" and "tensor" it is written at."""
        return frozenset(spelling.split(".")[0] for spelling in self.spellings) & {"tile", "tensor"}


class Spelling(NamedTuple):
    """An op as a kernel names it: `pl.add`, `pl.tile.add` and `pl.tensor.add` are three spellings of one op."""

    op: Op
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"pl.{self.name}" if self.namespace == "pl" else f"pl.{self.namespace}.{self.name}"

    def __call__(self, *args: object, **kwargs: object) -> None:
        raise TypeError(f"{self} has a meaning only in the body of a kernel")


SPELLINGS: dict[str, Spelling] = {}


def op(
    spellings: str,
    dtypes: Dtypes | None = None,
    *,
    keywords: Mapping[str, str] | None = None,
    updates: bool = False,
    in_place: bool = False,
) -> Callable[[Rule], Rule]:
    """Define an op by its rule.

    The rule takes a `Site` and then the op's own parameters, whose annotations say what each accepts (see
    `operands.KINDS`). It raises `Fault` if the call is wrong. Otherwise it returns a `Plan`, or the value of the call
    if that is a constant or is made of other ops (`Site.call`).

    Args:
        spellings: such as "pl.load tile.load"; "*.add" is short for pl, tile and tensor. The namespace "ir" holds
            the ops that only the front end writes.
        dtypes: those that its first tile or tensor other than `acc` and `mask` (with none, its result) may have.
        keywords: other names for its parameters.
        updates: its result replaces its first operand, even when the kernel does not assign it.
        in_place: its result may take the buffer of an operand that is not used again.
    """
    names = tuple(
        expanded
        for spelling in spellings.split()
        for expanded in dict.fromkeys(spelling.replace("*", namespace) for namespace in ("pl", "tile", "tensor"))
    )

    def define(rule: Rule) -> Rule:
        defined = Op(names[0].split(".")[1], names, rule, dtypes, keywords or {}, updates, in_place)
        for name in names:
            if name in SPELLINGS:
                raise ValueError(f"{name} is defined twice")
            SPELLINGS[name] = Spelling(defined, *name.split("."))
        return rule

    return define


def all_ops() -> list[Op]:
    return list(dict.fromkeys(spelling.op for spelling in SPELLINGS.values()))
