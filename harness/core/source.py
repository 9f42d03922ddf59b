"""The user's source files: their text, and which of their lines a Python frame or an exception points to.

A file's text is read when it is imported, so that an edit during a run changes nothing.
"""

import inspect
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Mapping
from types import FrameType
from typing import Any

# For each file: the import that it was read for, and its lines. Each import or reload has a new spec.
_KEPT: dict[str, tuple[object, list[str]]] = {}


def lines_of(file: str, module_globals: Mapping[str, Any]) -> list[str]:
    """The lines of `file`, read on the first call for this import of its module. Empty if it cannot be read."""
    this_import = module_globals.get("__spec__") or module_globals.get("__loader__")
    if this_import is None or file not in _KEPT or _KEPT[file][0] is not this_import:
        linecache.checkcache(file)
        _KEPT[file] = this_import, linecache.getlines(file, dict(module_globals))
    return _KEPT[file][1]


def known_lines(file: str) -> list[str]:
    return _KEPT[file][1] if file in _KEPT else linecache.getlines(file)


def line_of(file: str, number: int) -> str:
    lines = known_lines(file)
    return lines[number - 1] if 0 < number <= len(lines) else ""


Place = tuple[str | None, int | None]

_OURS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<")
_LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def is_users(file: str) -> bool:
    """A package may be installed in another environment that this one builds on."""
    return not (file.startswith(_OURS) or file.startswith(_LIBRARIES)) and "/site-packages/" not in file


def user_place(frames: Iterable[tuple[FrameType, int]]) -> Place:
    """Of frames listed innermost first, the first in the user's code; failing that, the first that is not ours."""
    foreign: Place = None, None
    for frame, line in frames:
        file = frame.f_code.co_filename
        if is_users(file):
            return file, line
        if foreign[0] is None and not is_ours(file):
            foreign = file, line
    return foreign


def caller_place() -> Place:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_OURS):  # To find the line of each would take longer.
        frame = frame.f_back
    return user_place(traceback.walk_stack(frame)) if frame else (None, None)


def definition_place(function: object) -> Place:
    code = getattr(inspect.unwrap(function) if callable(function) else None, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code and not is_ours(code.co_filename) else (None, None)


def signature_of(function: Callable[..., object], *, follow_wrapped: bool = True) -> inspect.Signature:
    """A user's function's signature. From Python 3.14 annotations may use names that only a type checker imports."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)
    return inspect.signature(function, follow_wrapped=follow_wrapped)


def parser_place(error: BaseException) -> Place | None:
    """The kernel line that an error of the real toolchain's parser is about."""
    span = getattr(error, "span", None)
    return (span["filename"], span["line"]) if isinstance(span, dict) and span.get("line", 0) > 0 else None
