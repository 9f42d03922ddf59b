"""`@pl.jit`: a function that is compiled for the arguments that it is called with."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from harness.core.config import RunConfig
from harness.debug.postmortem import RECENT_CALLS
from harness.ir.enums import FunctionType, Level, ParamDirection
from harness.language.source import ProgramSource, Source, decorator
from harness.standin.boundary import entry_point, require_in_version

if TYPE_CHECKING:
    from harness.standin.compiled import CheckedProgram, CompiledProgram


class JITFunction(Source):
    jit = True

    def __init__(self, function: Any, kind: FunctionType, **options: Any) -> None:
        super().__init__(function, kind, **options)
        self._func = function  # Upstream's name.
        self._cache: dict[Any, CompiledProgram] = {}  # Upstream's name, which tests clear and count.
        if (recent := RECENT_CALLS.get()) and recent.is_script:
            recent.watch()  # It may compute its reference before it calls the kernel.

    @property
    def param_names(self) -> list[str]:
        return list(self.signature.parameters)

    @property
    def output_param_names(self) -> list[str]:
        """The parameters that are pl.Out or pl.InOut."""
        from harness.language.parameters import declared_as

        declared = {name: declared_as(self, name) for name in self.param_names}
        return [name for name, each in declared.items() if each and each.direction is not ParamDirection.In]

    @entry_point
    def __call__(self, /, *args: Any, config: RunConfig | None = None, **kwargs: Any) -> Any:
        from harness.standin import specialise

        function, arguments = specialise.bound(self, args, kwargs)
        compiled = specialise.compiled(function, specialise.from_values(function, arguments), config, self._cache)
        return compiled(*arguments.values(), config=config)

    @entry_point
    def compile(self, /, *args: Any, config: RunConfig | None = None, **kwargs: Any) -> CompiledProgram:
        """Compile for sample arguments; or, given no tensors, for the annotations and the scalars that are named."""
        from harness.standin import specialise

        return specialise.compiled(*specialise.from_samples(self, args, kwargs, config), config, self._cache)

    @entry_point
    def warmup(self, /, *args: Any, config: RunConfig | None = None, **kwargs: Any) -> CompiledProgram:
        """As `compile`. Upstream also builds the binaries now, of which the simulator has none."""
        require_in_version("JITFunction.warmup", config=config)
        return self.compile(*args, config=config, **kwargs)

    @entry_point
    def lower(self, /, *args: Any, config: RunConfig | None = None, **kwargs: Any) -> CheckedProgram:
        """Check it as `compile` does, and keep nothing."""
        from harness.standin import specialise

        return specialise.compiled(*specialise.from_samples(self, args, kwargs, config), config, {})._checked()

    @entry_point
    def specialize(self, /, *args: Any, **kwargs: Any) -> ProgramSource:
        """A program with the shapes and constants of these samples, for `ir.compile` or a case."""
        from harness.standin import specialise

        require_in_version("JITFunction.specialize")
        return specialise.as_program(*specialise.from_samples(self, args, kwargs, None))


def _decorator(spelling: str, keywords: str, kind: FunctionType, **fixed: Any) -> Any:
    return decorator(spelling, keywords, partial(JITFunction, kind=kind, **fixed))


_EXTERN_KEYWORDS = "core_type source aic_source aiv_source dual_aiv_dispatch include_dirs"

jit = _decorator("pl.jit", "auto_scope", FunctionType.Orchestration)
jit.incore = _decorator("pl.jit.incore", "level", FunctionType.InCore)
jit.aic = _decorator("pl.jit.aic", "", FunctionType.InCore, level=Level.AIC)
jit.aiv = _decorator("pl.jit.aiv", "", FunctionType.InCore, level=Level.AIV)
jit.inline = _decorator("pl.jit.inline", "auto_scope", FunctionType.Inline)
jit.opaque = _decorator("pl.jit.opaque", "", FunctionType.Opaque)
jit.graph = _decorator("pl.jit.graph", "", FunctionType.Graph)
jit.host = _decorator("pl.jit.host", "auto_scope", FunctionType.Orchestration, level=Level.HOST)
jit.extern = _decorator("pl.jit.extern", _EXTERN_KEYWORDS, FunctionType.InCore, external=True)
