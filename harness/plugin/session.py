"""The settings of one pytest run, whether the run has anything to do with us, and readying its process if so."""

from __future__ import annotations

import gc
import os
import sys
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import TypeVar

import pytest

from harness.core.config import RunConfig, using_config
from harness.core.finding import CaseError
from harness.core.host import share_of_cores
from harness.core.names import choose
from harness.core.platforms import ALL_PLATFORM_IDS, RUNTIMES, is_card
from harness.core.source import lines_of
from harness.plugin.options import GIVEN, option, options
from harness.plugin.private import fixture_function
from harness.session.options import OF_TOOLCHAIN

T = TypeVar("T")


@dataclass
class Settings:
    config: RunConfig
    platforms: tuple[str, ...]  # As asked for.
    engines: dict[str, str]  # By platform, for each that is offered.
    manual: str
    active: bool  # An option of ours was given, or a collected test uses us. Until then we change nothing.
    usage_error: str | None = None  # One that an xdist worker met.


_SETTINGS = pytest.StashKey[Settings]()
_USES_HARNESS = pytest.StashKey[bool]()


def settings(config: pytest.Config) -> Settings:
    return config.stash[_SETTINGS]


def for_the_run(config: pytest.Config, context: AbstractContextManager[T]) -> T:
    """Enter `context` now, and leave it when pytest ends."""
    value = context.__enter__()
    config.add_cleanup(lambda: context.__exit__(None, None, None))  # type: ignore[arg-type]
    return value


def is_worker(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput")


def refuse(config: pytest.Config, message: str) -> None:
    """End the run as a usage error. An xdist worker cannot raise one: it tells its controller, and runs nothing."""
    if not is_worker(config):
        raise pytest.UsageError(message)
    settings(config).usage_error = message


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    try:
        given, active = options(config), config.stash.get(GIVEN, False)
        platforms, manual = given.platforms(), choose("--manual value", given["manual"], ("exclude", "include", "only"))
        chosen = Settings(given.run_config(platforms[0]), platforms, given.engines(), manual, active)
    except ValueError as error:
        raise pytest.UsageError(str(error)) from None
    config.stash[_SETTINGS] = chosen
    for_the_run(config, using_config(chosen.config, all_threads=True))
    idle = [f"--{name}" for name, each in OF_TOOLCHAIN.items() if option(config, name) != each.default]
    if idle and "pypto" not in chosen.engines.values() and not is_worker(config):
        message = f"unsupported without the pypto engine, and so without effect: {', '.join(idle)}"
        config.issue_config_time_warning(pytest.PytestConfigWarning(message), stacklevel=2)


def describe_platforms(config: pytest.Config) -> list[str]:
    """Each platform with its engine and cards. Raises `DeviceError` for a card that is not here."""
    chosen, lines = settings(config), []
    for platform in chosen.platforms:
        engine = chosen.engines[platform]
        line = f"engine {engine}, platform {platform}"
        if engine == "embedded":
            line += " (simulated)"
        elif is_card(platform, engine) and _executes_here(config):
            from harness.devices.discovery import find_devices

            line += f" on {', '.join(map(str, find_devices(platform, chosen.config.device_ids)))}"
        if engine == "pypto":
            line += ", also simulated" if chosen.config.simulate else ", not simulated"
        lines.append(line)
    return lines


def _executes_here(config: pytest.Config) -> bool:
    if settings(config).config.codegen_only or config.getoption("collectonly"):
        return False
    workers = config.getoption("tx", None) or []
    return is_worker(config) or not any("ssh=" in spec or "socket=" in spec or "via=" in spec for spec in workers)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: pytest.Session) -> None:
    if settings(session.config).active:
        try:
            describe_platforms(session.config)
        except CaseError as error:
            refuse(session.config, str(error))


@contextmanager
def _garbage_thresholds(*thresholds: int) -> Iterator[None]:
    """Python's own are made for small programs. Those that a user's code chooses, before or meanwhile, stay."""
    before = gc.get_threshold()
    if 0 < before[0] < thresholds[0]:
        gc.set_threshold(*thresholds)
    try:
        yield
    finally:
        if gc.get_threshold()[0] == thresholds[0]:
            gc.set_threshold(*before)


@pytest.hookimpl(wrapper=True)
def pytest_collection(session: pytest.Session) -> Generator[None, object, object]:
    with _garbage_thresholds(1_000_000):  # Else looking for garbage takes a fifth of the import of torch.
        result = yield
    if settings(session.config).active:
        # A small case is over between two collections. Full ones stay as frequent, as they free large tensors.
        for_the_run(session.config, _garbage_thresholds(10_000, 2, 2))
    return result


def pytest_collection_finish(session: pytest.Session) -> None:
    _read_sources(session)
    if not settings(session.config).active:
        return
    # What torch made at import lives to the end. Each full collection, and pytest's own at exit, would walk all of it.
    gc.freeze()
    workers = getattr(session.config, "workerinput", {}).get("workercount", 1)
    if workers > 1 and "OMP_NUM_THREADS" not in os.environ:
        _share_cores()


def _read_sources(session: pytest.Session) -> None:
    """Read the files that may define kernels now, just after they were imported.

    A decorator reads its own file when it runs. But a kernel that is defined inside a function, such as `get_program`,
    is decorated only when its test runs, and the file may have been edited by then.
    """
    language = sys.modules.get("pypto.language")
    if language is None and "harness.core.case" not in sys.modules:
        return
    tests = {getattr(item, "module", None) for item in session.items}
    for module in list(sys.modules.values()):
        names = vars(module) if type(module) is ModuleType else {}
        if names.get("__file__") and (module in tests or (language and names.get("pl") is language)):
            lines_of(names["__file__"], names)


def _share_cores() -> None:
    """Left alone, torch and BLAS in each xdist worker would take every core."""
    from threadpoolctl import threadpool_limits

    share = share_of_cores()
    os.environ["OMP_NUM_THREADS"] = str(share)  # For libraries and device workers that are yet to start.
    threadpool_limits(share)
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(share)


def uses_harness(item: pytest.Item) -> bool:
    """Whether the test takes a fixture of ours, has a marker that can only be ours, or sits beside our objects."""
    if _USES_HARNESS not in item.stash:
        item.stash[_USES_HARNESS] = takes_our_fixture(item) or _in_our_module(item) or _has_our_marker(item)
    return item.stash[_USES_HARNESS]


def takes_our_fixture(item: pytest.Item) -> bool:
    names = "test_runner", "test_config", "device_ids"  # A project may have its own of these names.
    return any(_is_ours(fixture_function(item, name)) for name in names)


def _in_our_module(item: pytest.Item) -> bool:
    module = item.getparent(pytest.Module)
    if module is None or not isinstance(item, pytest.Function):
        return False
    if _USES_HARNESS not in module.stash:
        module.stash[_USES_HARNESS] = any(map(_is_ours, vars(module.obj).values()))
    return module.stash[_USES_HARNESS]


def _is_ours(value: object) -> bool:
    kind = type(value)  # Not isinstance, which would wake another project's lazy proxies.
    if issubclass(kind, ModuleType):
        home = getattr(value, "__name__", "")
    else:
        home = value.__module__ if issubclass(kind, type | type(_is_ours)) else kind.__module__
    return home == "harness" or str(home).startswith(("harness.", "pypto.language"))


def _has_our_marker(item: pytest.Item) -> bool:
    names = (*ALL_PLATFORM_IDS, *RUNTIMES)
    return any(
        mark.name == "requires_op" or any(arg in names for arg in mark.args if isinstance(arg, str))
        for mark in item.iter_markers()
        if mark.name in ("requires_op", "arch", "runtime", "platforms")
    )
