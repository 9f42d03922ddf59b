"""Tells whether what a test or a golden depends on has changed: the user's code, the files it reads, and the libraries.

Everything here errs on one side. It may count a dependency that is none, which costs a run, and where it cannot see
what code depends on, it says so and the code runs.
"""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any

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
    """A digest of a file's contents, or of the names in a folder."""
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


Site = tuple[str, int]  # A file of the project, and a line.

_LISTINGS = {"os.listdir", "os.scandir"}
# After one of these, the result may depend on anything.
_OUTSIDE = {"subprocess.Popen", "os.system", "os.posix_spawn", "ctypes.dlopen", "socket.connect", "sqlite3.connect"}
_EVENTS = {"open", *_LISTINGS, *_OUTSIDE}
_MACHINERY = ("harness.", "_pytest.", "xdist.", "execnet.", "linecache")
_READING_FOR_USERS = ("harness.language.", "harness.standin.")  # As `pl.loads` and `from_dir` do.
_SYSTEM = ("/proc/", "/sys/", "/dev/")


class FileReads:
    """Notes each file that the project's code reads, with the line that read it, through Python's audit events."""

    def __init__(self) -> None:
        self.files: dict[Site, dict[str, str]] = {}  # The digest of each, as it was when it was first read there.
        self.outside: set[Site] = set()  # The lines that ran a program, loaded a library or used the network.
        self._written: set[str] = set()

    @contextmanager
    def noting(self) -> Iterator[None]:
        _install()
        _ACTIVE.append(self)
        try:
            yield
        finally:
            _ACTIVE.remove(self)

    def _note(self, site: Site, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _OUTSIDE:
            self.outside.add(site)
            return
        if isinstance(arguments[0], int):  # A descriptor, whose file was noted when it was opened.
            return
        path = os.path.abspath(os.fsdecode(arguments[0] or "."))
        flags = 0 if event in _LISTINGS else arguments[2]
        if flags & (os.O_TRUNC | os.O_EXCL):  # What the code itself has written is none of its inputs.
            self._written.add(path)
        elif not (flags & os.O_WRONLY or path in self._written or path.startswith(_SYSTEM)) and is_project_file(path):
            known = self.files.setdefault(site, {})
            if path not in known:
                known[path] = file_digest(path)


_ACTIVE: list[FileReads] = []


@cache
def _install() -> None:
    """Python cannot remove such a hook, so a process gets one, and only when it is needed."""
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and _ACTIVE and (site := _asking_line(sys._getframe().f_back, is_read=event == "open")):
        for reads in _ACTIVE:
            reads._note(site, event, arguments)


def _asking_line(frame: FrameType | None, *, is_read: bool) -> Site | None:
    """The innermost line of the project, unless the event serves an import, pytest or pto-harness."""
    while frame:
        file, module = frame.f_code.co_filename, str(frame.f_globals.get("__name__"))
        if file.startswith("<frozen importlib") or module.startswith(_MACHINERY):
            if not (is_read and module.startswith(_READING_FOR_USERS)):
                return None
        elif is_project_file(file):
            return file, frame.f_lineno
        frame = frame.f_back
    return None
