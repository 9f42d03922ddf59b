"""Turns an exception in the user's own Python into a finding on the user's line."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

from harness.core.finding import CaseError, Finding, Kind

Place = tuple[str | None, int | None]

_OURS = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<")
_LIBRARIES = tuple({sysconfig.get_path(name) + os.sep for name in ("stdlib", "purelib", "platlib")})


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def is_users(file: str) -> bool:
    return not file.startswith((*_OURS, *_LIBRARIES))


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
    return user_place(traceback.walk_stack(sys._getframe(1)))


def definition_place(function: object) -> Place:
    code = getattr(function, "__code__", None)
    return (code.co_filename, code.co_firstlineno) if code and not is_ours(code.co_filename) else (None, None)


def parser_place(error: BaseException) -> Place | None:
    """The kernel line that an error of the real toolchain's parser is about."""
    span = getattr(error, "span", None)
    return (span["filename"], span["line"]) if isinstance(span, dict) and span.get("line", 0) > 0 else None


@contextmanager
def blaming(kind: Kind, what: str, fallback: Place = (None, None)) -> Iterator[None]:
    """Raise whatever goes wrong inside as a `CaseError` that says `what` raised it."""
    try:
        yield
    except CaseError:
        raise
    except (Exception, SystemExit) as error:
        place = parser_place(error) or user_place(reversed(list(traceback.walk_tb(error.__traceback__))))
        message = f"{what} raised {type(error).__name__}: {error}"
        raise CaseError([Finding(kind, "error", message, *(place if place[0] else fallback))]) from None
