"""Versioned JSON files that a kill cannot leave half written."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
VERSION = 1


class StoreError(Exception):
    """A stored file cannot be used. It has been left as it was."""


def replace(path: Path, text: str) -> None:
    """Give `path` all of `text`, or leave it as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def save(path: Path, what: str, fields: Mapping[str, object]) -> None:
    replace(path, json.dumps({"format": f"pto-harness {what}", "version": VERSION, **fields}) + "\n")


def load(path: Path, what: str, build: Callable[[dict[str, Any]], T]) -> T | None:
    """What `build` makes of a file that `save` wrote, or None if there is no file."""
    try:
        data = json.loads(path.read_text(encoding="utf-8"))
        if data["format"] != f"pto-harness {what}":
            raise ValueError(f"its format is {data['format']!r}")
        if data["version"] != VERSION:
            raise StoreError(
                f"{path} has format version {data['version']!r}, and this pto-harness reads version {VERSION}. "
                "Upgrade pto-harness, or move the file away to start afresh."
            )
        return build(data)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise StoreError(
            f"{path} cannot be read as a pto-harness {what} ({error!r}). Restore it, or move it away to start afresh."
        ) from None
