"""Def-use chains: the op that computes each variable or the values merged into it, and the statements that use it."""

from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from functools import cache, cached_property
from typing import Any
from weakref import WeakKeyDictionary

from harness.ir.enums import MemorySpace
from harness.ir.nodes import Apply, Call, Const, Copy, Expr, Function, Stmt, Var
from harness.ir.op import Trait
from harness.ir.types import ScalarType, TileType
from harness.ir.walk import uses, walk


class Flow:
    """An index over statements. `flow_of` gives that of a function; the front end adds to one as it reads."""

    def __init__(self, body: Iterable[Stmt] = ()) -> None:
        self._body = tuple(body)
        self._sources: dict[object, Apply] = {}
        self._merges: dict[object, list[Expr[Any]]] = {}
        for stmt in walk(self._body):
            self.add(stmt)

    def add(self, stmt: Stmt) -> None:
        if isinstance(stmt, Apply):
            for result in stmt.results:
                self._sources[result] = stmt
        elif isinstance(stmt, Copy):
            for target, value in zip(stmt.targets, stmt.values, strict=True):
                self._merges.setdefault(target, []).append(value)

    def source(self, value: object) -> Apply | None:
        return self._sources.get(value) if isinstance(value, Var) else None

    def merges(self, value: Expr[Any]) -> Sequence[Expr[Any]]:
        return self._merges.get(value, ())

    @cached_property
    def _users(self) -> dict[Var, list[Stmt]]:
        users: dict[Var, list[Stmt]] = {}
        for stmt in walk(self._body):
            for var in uses(stmt):
                users.setdefault(var, []).append(stmt)
        return users

    def dependents(self, value: Var, follow: Callable[[Var], object]) -> Iterator[Stmt]:
        """The statements of a finished function that use `value`, or a `follow`ed variable which is made from it."""
        reached = [value]
        for var in reached:
            for user in self._users.get(var, ()):
                yield user
                made = list(user.results) if isinstance(user, Apply) else []
                if isinstance(user, Copy):
                    made = [target for target, given in zip(user.targets, user.values, strict=True) if given is var]
                reached += [each for each in made if follow(each) and each not in reached]

    def feeders(self, values: Iterable[object], follow: Callable[[Var], object]) -> Iterator[Apply]:
        """The ops that `values` are computed from, going back through the variables that are to be `follow`ed."""
        pending, seen = list(values), set()
        while pending:
            value = pending.pop()
            if isinstance(value, tuple):
                pending += value
            elif isinstance(value, Var) and value not in seen and follow(value):
                seen.add(value)
                pending += self.merges(value)
                if source := self.source(value):
                    yield source
                    pending += source.inputs

    def alias(self, value: Expr[Any]) -> Expr[Any] | None:
        """The value whose memory this one is a view of, or updates in place."""
        source = self._sources.get(value)
        return source.effects.alias if source else None

    def owner(self, tile: Var) -> Var:
        """The tile that has the buffer which this one lies in."""
        while isinstance(alias := self.alias(tile), Var) and isinstance(alias.type, TileType):
            tile = alias
        return tile

    def has_product_layout(self, tile: Any) -> bool:
        """Whether the compiler types it with an accumulator's layout, which an op takes from its first operand."""
        while isinstance(getattr(tile, "type", None), TileType) and tile.type.space is MemorySpace.Vec:
            source = self.source(tile)
            earlier = (source.inputs if source.op.in_place else ()) if source else self.merges(tile)
            tile = next(iter(earlier), None)
        return getattr(getattr(tile, "type", None), "space", None) is MemorySpace.Acc

    def roots(self, value: Expr[Any], stop: Container[Var] = (), *, through_views: bool = True) -> list[Var]:
        """The variables whose memory `value` may be, looking through merges and views, and no further than `stop`."""
        found: list[Var] = []
        seen: set[Expr[Any]] = set()
        pending = [value]
        while pending:
            var = pending.pop()
            if var in seen or not isinstance(var, Var):
                continue
            seen.add(var)
            if var in stop:
                found.append(var)
            elif var in self._merges:
                pending += self._merges[var]
            elif through_views and (alias := self.alias(var)):
                pending.append(alias)
            else:
                found.append(var)
        return found


_FLOWS: WeakKeyDictionary[Function, Flow] = WeakKeyDictionary()


def flow_of(function: Function) -> Flow:
    if function not in _FLOWS:
        _FLOWS[function] = Flow(function.body)
    return _FLOWS[function]


def accessed(function: Function) -> tuple[set[Var], set[Var]]:
    """The tensors that the function's own ops read, and those that they write."""
    flow = flow_of(function)
    effects = [stmt.effects for stmt in walk(function.body) if isinstance(stmt, Apply | Call)]
    read = {root for each in effects for tensor in each.reads for root in flow.roots(tensor)}
    return read, {root for each in effects for tensor in each.writes for root in flow.roots(tensor)}


Form = dict[Any, int]  # The factor of each term. The term None is 1.


def linear(flow: Flow, value: Any) -> Form:
    """An integer as a sum of multiples of terms, so that `k + 64 - k` is seen to be 64."""
    if isinstance(value, Const):
        return {None: value.value}

    @cache
    def form(each: Any) -> Form:
        return _form(flow, each, form)

    return form(value)


def _form(flow: Flow, value: Any, form_of: Callable[[Any], Form]) -> Form:
    if isinstance(value, Const):
        return {None: value.value}
    source = flow.source(value)
    if source and source.op.has(Trait.ONE_ELEMENT):  # The same element, read twice on one line.
        container, indices = source.inputs
        assert isinstance(indices, tuple)
        return {(source.loc, container, *(frozenset(form_of(each).items()) for each in indices)): 1}
    if source is None or source.effects.machine:
        return {value: 1}
    op, operands = source.op, [each for each in source.arguments if isinstance(each, Expr)]
    if not all(isinstance(each.type, ScalarType) and each.type.dtype.is_int() for each in (value, *operands)):
        return {value: 1}
    forms, total = [form_of(each) for each in operands], Counter[Any]()
    if op.symbol in ("+", "-") and len(forms) == 2:
        total.update(forms[0])
        (total.update if op.symbol == "+" else total.subtract)(forms[1])
    elif op.symbol == "*":
        for a, m in forms[0].items():
            for b, n in forms[1].items():
                total[b if a is None else a if b is None else (op, frozenset((a, b)))] += m * n
    else:
        total[(op, *(frozenset(form.items()) for form in forms))] = 1
    return {term: factor for term, factor in total.items() if factor}
