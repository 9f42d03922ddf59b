"""Our stand-in for the `pypto` package. It exists only in a process that calls `install`."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

# Each module of upstream's that has names here, and the module of ours whose `NAMES` gives them. Any other name, and
# any other module under `pypto`, can be imported, and says `unsupported` when it is used.
_MODULES = {
    "pypto": "toolchain",
    "pypto.language": "language",
    "pypto.jit": "language",
    "pypto.backend": "toolchain",
    "pypto.ir": "toolchain",
    "pypto.ir.compiled_program": "toolchain",
    "pypto.ir.pass_manager": "toolchain",
    "pypto.passes": "toolchain",
    "pypto.pypto_core": "toolchain",
    "pypto.pypto_core.ir": "toolchain",
    "pypto.pypto_core.passes": "toolchain",
    "pypto.runtime": "toolchain",
    "pypto.runtime.runner": "toolchain",
    "pypto.runtime.tensor_spec": "toolchain",
}


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        ours = name.partition(".")[0] == "pypto"
        return ModuleSpec(name, self, origin="pto-harness stand-in", is_package=True) if ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__

        def attribute(wanted: str) -> Any:
            if f"{name}.{wanted}" in _MODULES and name != "pypto.language":
                return import_module(f"{name}.{wanted}")
            if wanted.startswith("__"):
                raise AttributeError(wanted)
            names = import_module(f"{__name__}.{_MODULES[name]}").NAMES if name in _MODULES else {}
            if wanted in names:
                vars(module).update({key: value for key, value in names.items() if f"{name}.{key}" not in _MODULES})
                return names[wanted]
            return import_module("harness.language.namespace").unknown(
                name.replace("pypto.language", "pl"), wanted, names
            )

        module.__getattr__ = attribute  # type: ignore[method-assign, assignment]


_FINDER = _Finder()


def install() -> None:
    """From now on `import pypto` gives the stand-in."""
    if _FINDER not in sys.meta_path:
        real_toolchain_present()  # Asked now, before the stand-in hides it.
        for name in [name for name in sys.modules if name.partition(".")[0] == "pypto"]:
            del sys.modules[name]
        sys.meta_path.insert(0, _FINDER)


@cache
def real_toolchain_present() -> bool:
    """The `pypto` on PyPI is another project, which has no `pypto.language`."""
    specs = (finder.find_spec("pypto", None) for finder in sys.meta_path if finder is not _FINDER)
    spec = next(filter(None, specs), None)
    return any(Path(folder, "language").is_dir() for folder in (spec and spec.submodule_search_locations) or ())
