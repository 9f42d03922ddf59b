"""Direct calls and scripts on the real toolchain: each launch is simulated first, on copies of its tensors.

The entry points of the real PyPTO are wrapped. What they compile, launch and return is unchanged, but a fault that the
simulator finds is raised before the launch, as it is with the stand-in.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

from harness.core.ambient import Ambient
from harness.core.config import MemoryPlanner, RunConfig, session_config, using_config
from harness.core.finding import Finding
from harness.core.ranks import DistributedConfig
from harness.core.rings import RING_VARIABLES
from harness.core.source import caller_place
from harness.engines.toolchain.counterparts import (
    SPECIALISING,
    CannotSimulate,
    counterpart_of,
    keep_sources,
    simulating,
)
from harness.engines.toolchain.installation import optional
from harness.standin.boundary import BadCall, BadTensor, deliver, entry_point

_INSIDE = Ambient[bool](False)  # One entry point of PyPTO's has called another.
# By folder: the real program or jit function, its DistributedConfig, and its planner.
_BUILDS: dict[Path, tuple[Any, Any, MemoryPlanner | None]] = {}


@functools.cache
def wrap_entry_points() -> None:
    keep_sources()
    ir, runtime = import_module("pypto.ir"), import_module("pypto.runtime")
    jit = optional("jit.decorator", "JITFunction")
    on_host = optional("ir.distributed_compiled_program", "DistributedCompiledProgram")
    for owner, name in (ir, "compile"), (jit, "compile"):
        if hasattr(owner, name):
            setattr(owner, name, _remembering(getattr(owner, name)))
    for owner, name, simulate in (
        (jit, "__call__", _of_jit),
        (optional("ir.compiled_program", "CompiledProgram"), "__call__", _of_compiled),
        (on_host, "__call__", _of_compiled),
        (on_host, "prepare", _of_prepared_worker),
        (optional("runtime", "ChipWorker"), "run", lambda worker, *args, **kwargs: _of_compiled(*args, **kwargs)),
        (runtime, "execute_compiled", _of_folder),
    ):
        if owner is not None and name in vars(owner):
            setattr(owner, name, _simulating_first(getattr(owner, name), simulate))


def _remembering(compile: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(compile)
    def wrapper(program: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with SPECIALISING.using(True):
            compiled = compile(program, *args, **kwargs)
        ranks = kwargs.get("distributed_config") or getattr(kwargs.get("config"), "distributed_config", None)
        if folder := getattr(compiled, "output_dir", None):
            _BUILDS[Path(folder).resolve()] = (
                program,
                ranks,
                _planner(kwargs.get("config"), kwargs.get("memory_planner")),
            )
        return compiled

    return wrapper


def _simulating_first(launch: Callable[..., Any], simulate: Callable[..., None]) -> Callable[..., Any]:
    @entry_point
    def check(*args: Any, **kwargs: Any) -> None:
        findings: list[Finding] = []
        with simulating(findings, caller_place()):
            try:
                simulate(*args, **kwargs)
            except (BadCall, BadTensor) as error:  # If the call is wrong, PyPTO is about to say so itself.
                raise CannotSimulate(str(error)) from None
        deliver(findings, session_config())

    @functools.wraps(launch)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if session_config().simulate and not _INSIDE.get():
            check(*args, **kwargs)
        with _INSIDE.using(True), SPECIALISING.using(True):
            return launch(*args, **kwargs)

    return wrapper


def _of_jit(kernel: Any, /, *args: Any, config: Any = None, **kwargs: Any) -> None:
    ranks = getattr(config, "distributed_config", None)
    _simulate(kernel, args, kwargs, _settings(getattr(config, "platform", "a2a3sim"), config, ranks, _planner(config)))


def _of_compiled(compiled: Any, /, *args: Any, config: Any = None) -> None:
    _of_folder(compiled.output_dir, args, platform=(config or compiled).platform, config=config)


def _of_folder(
    work_dir: str | os.PathLike[str], args: Sequence[Any], *, platform: str, config: Any = None, **_: Any
) -> None:
    if (folder := Path(work_dir).resolve()) not in _BUILDS:
        raise CannotSimulate(f"{folder} was not compiled in this process")
    program, ranks, planner = _BUILDS[folder]
    _simulate(program, args, {}, _settings(platform, config, ranks, planner))


def _of_prepared_worker(*args: Any, **kwargs: Any) -> None:
    raise CannotSimulate("a prepared worker keeps its tensors on the cards")


def _planner(real: Any, given: Any = None) -> MemoryPlanner | None:
    """The one that a compile is `given`, or else that of PyPTO's `RunConfig`, or else that of its `PassContext`."""
    context = import_module("pypto.pypto_core.passes").PassContext.current()
    choices = given, getattr(real, "memory_planner", None), context and context.get_memory_planner()
    return next((MemoryPlanner.__members__.get(each.name) for each in choices if each is not None), None)


def _settings(platform: str, real: Any, ranks: Any, planner: MemoryPlanner | None) -> RunConfig:
    """Our settings for a launch with PyPTO's `RunConfig` and `DistributedConfig`, either of which may be None."""
    if is_dataclass(ranks):
        ranks = DistributedConfig(**{each.name: getattr(ranks, each.name) for each in fields(DistributedConfig)})
    rings: dict[str, Any] = {field: getattr(real, field, None) for field in RING_VARIABLES}
    context = import_module("pypto.pypto_core.passes").PassContext.current()
    runtime = context.get_runtime().name.lower() if context else None
    return RunConfig(
        platform=platform, engine="embedded", runtime=runtime, distributed_config=ranks, memory_planner=planner, **rings
    )


def _simulate(program: Any, args: Sequence[Any], kwargs: dict[str, Any], config: RunConfig) -> None:
    import torch

    from harness.language.source import Source
    from harness.standin import specialise
    from harness.standin.compiled import CompiledProgram, pinned, settings
    from harness.standin.distributed import DistributedCompiledProgram, runs_on_host

    copies: dict[int, torch.Tensor] = {}

    def copied(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return copies.setdefault(id(value), value.detach().clone())
        if hasattr(value, "shape"):
            raise CannotSimulate("one of its tensors lives on the card")
        return value

    values, named = [copied(each) for each in args], {name: copied(each) for name, each in kwargs.items()}
    counterpart = counterpart_of(program)
    with using_config(settings(config)):
        if isinstance(counterpart, Source) and counterpart.jit:
            counterpart, arguments = specialise.bound(counterpart, values, named)
            compiled = specialise.compiled(counterpart, specialise.from_values(counterpart, arguments), config, {})
            values = list(arguments.values())
        else:
            compiled = (DistributedCompiledProgram if runs_on_host(counterpart) else CompiledProgram)(
                counterpart, {}, pinned(config)
            )
        compiled(*values, config=config)
