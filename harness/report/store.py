"""The files that runs keep: versioned JSON that a kill cannot leave half written, and the nightly's output folder.

A nightly replaces or deletes only what a nightly wrote there.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from harness.core.files import locked, replace_text

T = TypeVar("T")
VERSION = 1


class StoreError(ValueError):
    """A stored file cannot be used. It has been left as it was."""


def save(path: Path, what: str, fields: Mapping[str, object]) -> None:
    replace_text(path, json.dumps({"format": f"pto-harness {what}", "version": VERSION, **fields}) + "\n")


@contextmanager
def updating(path: Path) -> Iterator[None]:
    """Keep other runs from `path`, so that it can be loaded, changed and saved with no entry of theirs lost."""
    target = path.resolve()
    try:
        with locked(target.with_name(f".{target.name}.lock")):
            yield
    except OSError as error:
        raise StoreError(f"{path} was not updated: {error}") from None


def load(path: Path, what: str, build: Callable[[dict[str, Any]], T]) -> T | None:
    """What `build` makes of a file that `save` wrote, or None if there is no file."""
    try:
        data = json.loads(path.read_bytes())
        if data["format"] != f"pto-harness {what}":
            raise ValueError(f"its format is {data['format']!r}")
        if data["version"] == VERSION:
            return build(data)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StoreError(
            f"{path} cannot be read as a pto-harness {what} ({error!r}). Restore it, or move it away to start afresh."
        ) from None
    raise StoreError(
        f"{path} has format version {data['version']!r}, and this pto-harness reads version {VERSION}. "
        "Upgrade pto-harness, or move the file away to start afresh."
    )


# Each report, and what its start holds if a nightly wrote it.
REPORTS = {
    "index.html": rb"<head><meta http-equiv=\"Content-Security-Policy\" content=\"default-src data: blob: ",
    "summary.md": rb"\A# Nightly (passed|FAILED|NOT FINISHED)\s+Run .*, commit `",
    "junit.xml": rb"<property name=\"run_id\" value=",
    "benchmarks.json": rb"\A\{\s*\"run\": \{\s*\"version\": \d+,\s*\"run_id\"",
}
_START = 1 << 20  # Bytes.
_LCOV = rb"\A(\Z|TN:|SF:)"
_ALLURE_RESULT = re.compile(
    r"[0-9a-f-]{36}-(result\.json|container\.json|globals\.json|attachment(\..*)?)|history/(history|\w+-trend)\.json"
)


class NightlyFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.previous = path, path / "previous"
        self.results, self.coverage = path / "allure-results", path / "coverage.lcov"
        self.history, self.baseline, self.costs = (
            path / "history" / f"{name}.json" for name in ("history", "baseline", "costs")
        )

    def foreign(self) -> list[Path]:
        """The files that a nightly would replace, and that no nightly wrote."""
        reports = [folder / name for folder in (self.path, self.previous) for name in REPORTS]
        ours = [path for path in reports if _starts_with(path, REPORTS[path.name])]
        found = [path for path in reports if path not in ours and (path.exists() or path.is_symlink())]
        # Other tools write these formats too, so they are a nightly's only beside one of its reports.
        if self.coverage.exists() and not (ours and _starts_with(self.coverage, _LCOV)):
            found.append(self.coverage)
        if self.results.is_file() or self.results.is_symlink() or (not ours and any(self.results.glob("*"))):
            found.append(self.results)
        return found

    def start_night(self, summary: str) -> None:
        """Put the last reports away, so that nothing at the top of the folder is taken for tonight's unless it is."""
        if foreign := self.foreign():
            names = ", ".join(str(path.relative_to(self.path)) for path in foreign)
            raise StoreError(
                f"{self.path} holds files that no nightly wrote, and this one would replace them: {names}. "
                "Move them away, or give --out a folder of its own."
            )
        if any((self.path / name).exists() for name in REPORTS if name != "summary.md"):  # Else that run never ended.
            self.previous.mkdir(exist_ok=True)
            for name in REPORTS:
                (self.previous / name).unlink(missing_ok=True)
                if (self.path / name).exists():
                    (self.path / name).replace(self.previous / name)
        replace_text(self.path / "summary.md", summary)
        self.coverage.unlink(missing_ok=True)
        for path in list(self.results.rglob("*")):
            if _ALLURE_RESULT.fullmatch(path.relative_to(self.results).as_posix()):
                path.unlink()


def _starts_with(path: Path, pattern: bytes) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return re.search(pattern, file.read(_START)) is not None
