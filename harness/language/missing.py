"""Names that only the real toolchain has. A file may import and mention them; using one is `unsupported`."""

from __future__ import annotations

import inspect
from typing import Any

from harness.core.blame import caller_place
from harness.core.finding import CaseError, Finding


class Missing:
    def __init__(self, name: str, hint: str = "") -> None:
        self._name, self._hint = name, hint

    def __str__(self) -> str:
        return f"the embedded engine has no {self._name}{self._hint or ': it needs the real PyPTO toolchain'}"

    def __repr__(self) -> str:
        return f"<unsupported {self._name}>"

    def __getattr__(self, name: str) -> Missing:
        if name.startswith("_") or name == "pytestmark":
            raise AttributeError(name)
        return Missing(f"{self._name}.{name}", self._hint)

    def __getitem__(self, _: object) -> Missing:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Missing:
        if len(args) == 1 and not kwargs and (inspect.isfunction(args[0]) or inspect.isclass(args[0])):
            return self  # As a decorator it must not break the import: the case that uses the result is told.
        raise CaseError([Finding("unsupported", "error", str(self), *caller_place())])
