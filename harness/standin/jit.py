"""`@pl.jit`: a function that is compiled for the arguments that it is called with."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from harness.ir.enums import FunctionType, Level
from harness.language.source import Source


class JITFunction(Source):
    jit = True

    def __init__(self, function: Any, kind: FunctionType, **options: Any) -> None:
        super().__init__(function, kind, **options)
        self._cache: dict[Any, Any] = {}

    def __call__(self, *args: Any, config: Any = None, **kwargs: Any) -> Any:
        from harness.standin.compiled import call

        return call(self, dict(self.signature.bind(*args, **kwargs).arguments), config)


def _decorator(kind: FunctionType, **fixed: Any) -> Any:
    def decorate(func: Callable[..., Any] | None = None, **options: Any) -> Any:
        return partial(decorate, **options) if func is None else JITFunction(func, kind, **{**options, **fixed})

    return decorate


jit = _decorator(FunctionType.Orchestration)
jit.incore = _decorator(FunctionType.InCore)
jit.inline = _decorator(FunctionType.Inline)
jit.opaque = _decorator(FunctionType.Opaque)
jit.host = _decorator(FunctionType.Orchestration, level=Level.HOST)
jit.extern = _decorator(FunctionType.InCore, external=True)
