"""How a tool follows the front end through the source, to tie the IR to it. With no follower, nothing is added."""

import ast
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Protocol

from harness.ir.nodes import Loc, Stmt


class Trail(Protocol):
    """One reading of one function. A helper that is inlined twice is read twice."""

    def loc(self, node: ast.expr | ast.stmt | ast.arg) -> Loc: ...

    def through(self, body: list[ast.stmt]) -> Iterator[ast.stmt]:
        """The statements of a block, each given when the front end is about to read it."""


# Takes the file, the function, and what adds a statement to the IR. A cache of compiles must have it in its key.
Follower = Callable[[str, ast.FunctionDef, Callable[[Stmt], None]], Trail]
FOLLOWER: ContextVar[Follower | None] = ContextVar("follower", default=None)
