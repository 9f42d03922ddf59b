"""Our stand-in for the `pypto` package. It exists only in a process that calls `install`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType

from harness import engines
from harness.standin.modules import Module, has_module


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if not has_module(name):
            return None
        return ModuleSpec(name, self, origin=engines.STANDIN_ORIGIN, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return Module(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """A module finds its names when they are asked for."""


_FINDER = _Finder()


def install() -> None:
    """From now on `import pypto` gives the stand-in."""
    if _FINDER not in sys.meta_path:
        sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, _AfterRealImport)]
        for name in [name for name in sys.modules if name.partition(".")[0] == "pypto"]:
            del sys.modules[name]
        sys.meta_path.insert(0, _FINDER)


class _AfterRealImport:
    """A finder that lets the real `pypto` load as usual, and then wraps its entry points."""

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name != "pypto":
            return None
        sys.meta_path.remove(self)
        spec = find_spec(name)
        if spec and spec.loader:
            load = spec.loader.exec_module

            def load_and_wrap(module: ModuleType) -> None:
                load(module)
                simulate_beside_toolchain()

            spec.loader.exec_module = load_and_wrap  # type: ignore[method-assign]
        return spec


def simulate_beside_toolchain() -> None:
    """Have `beside` wrap the real `pypto` once it is imported. This does not import it, which takes seconds."""
    if "pypto" in sys.modules:
        from harness.standin.beside import wrap_entry_points

        wrap_entry_points()
    elif not any(isinstance(each, _AfterRealImport) for each in sys.meta_path):
        sys.meta_path.insert(0, _AfterRealImport())


def provide(engine: str, *, simulate: bool = True) -> None:
    """Decide what `import pypto` gives under this `--engine`: the stand-in, or the toolchain with our checks beside."""
    if engines.uses_standin(engine):
        install()
    elif simulate:
        simulate_beside_toolchain()
