"""Decides what `import pypto` gives during a pytest run."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec

from harness import engines, standin


class _OnFirstKernel:
    """Installs the stand-in when `pypto.language` is first asked for."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "pypto.language":
            return None
        sys.meta_path.remove(self)
        standin.install()
        import_module("pypto")
        return find_spec(name)


def prepare_imports(engine: str) -> None:
    """The `pypto` on PyPI is another project. Its users keep it, unless they ask for what only ours has."""
    if not engines.uses_standin(engine):
        return
    if engine == "auto" and PathFinder.find_spec("pypto"):
        sys.meta_path.insert(0, _OnFirstKernel())
    else:
        standin.install()
