"""Tells whether what a test or a golden depends on has changed: the user's code, the files it reads, and the libraries.

Everything here errs on one side. It may count a dependency that is none, which costs a run, and where it cannot see
what code depends on, it says so and the code runs.
"""

from __future__ import annotations

import hashlib
import os
import sys
from functools import cache
from pathlib import Path

from harness.core.files import sizes_and_times
from harness.core.source import is_users

CACHE_FOLDER = ".pto-cache"
_LARGEST_READ = 64 << 20  # A larger file is known by its size and its time of change.


def digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def is_project_file(file: str) -> bool:
    """Whether the user may edit it: it is neither ours, nor Python's, nor installed."""
    return is_users(file) and not {"site-packages", "dist-packages", "lib-dynload"} & set(file.split(os.sep))


def loaded_files() -> set[str]:
    """The files of the project's modules that this process has imported."""
    # Not getattr, which would wake a module that loads lazily.
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return {file for file in files if isinstance(file, str) and os.path.isabs(file) and is_project_file(file)}


def named_variables(texts: set[str]) -> list[tuple[str, str]]:
    """The environment variables that are among a program's strings, or start with one such as `MODEL_`."""
    starts = tuple(text for text in texts if text.isupper() and text.endswith("_"))
    named = (name for name in os.environ if name in texts or name.startswith(starts))
    return sorted((name, os.environ[name]) for name in named if not name.startswith("PYTEST_"))


def file_digest(file: str) -> str:
    """Of a file's contents, or of the names in a folder."""
    try:
        if os.path.isdir(file):
            return digest(sorted(set(os.listdir(file)) - {"__pycache__", CACHE_FOLDER}))
        if os.path.isfile(file) and os.path.getsize(file) <= _LARGEST_READ:
            return hashlib.sha256(Path(file).read_bytes()).hexdigest()[:32]
        return digest(*sizes_and_times([file]))
    except OSError:
        return "unreadable"


@cache
def installation() -> str:
    """Changes with Python, with any installed package, and with pto-harness itself."""
    folders = dict.fromkeys(Path(folder) for folder in sys.path if folder.endswith("-packages"))
    records = (record for folder in folders for record in folder.glob("*-info"))
    return digest(sys.version, sorted(sizes_and_times([*records, *Path(__file__).parent.parent.rglob("*.py")])))
