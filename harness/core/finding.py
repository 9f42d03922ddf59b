"""Findings: what a run found and where in the user's source, as data, and the one way to turn them into text.

No code reads a finding's text. Whatever a program needs to know of a finding is its `code`, its span or its `values`.
"""

from __future__ import annotations

import ast
import os
import re
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple, TypedDict, cast, get_args

from typing_extensions import Unpack

from harness.core.source import Place, line_of, parser_place, user_place

Kind = Literal[
    "mismatch",
    "vacuous",
    "unwritten",
    "uninitialized",
    "out-of-bounds",
    "race",
    "ring",
    "deadlock",
    "syntax",
    "signature",
    "dtype",
    "capacity",
    "alignment",
    "miscompile",
    "unsupported",
    "golden",
    "crash",
    "timeout",
    "device",
]
KINDS: tuple[Kind, ...] = get_args(Kind)
Severity = Literal["error", "warning"]

_MAX_QUOTED = 400  # Characters of a source line.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]|\r(?!\n)"
)


class Related(NamedTuple):
    """Another place that has a part in a finding, such as the other access of a race."""

    what: str
    file: str
    line: int


class Details(TypedDict, total=False):
    """The optional parts of a `Finding` that do not say where it is."""

    cure: str
    related: tuple[Related, ...]
    values: Mapping[str, Any]
    recoverable: bool


def printable(text: str) -> str:
    """`text` with escapes for the characters that a terminal would obey, or that XML or UTF-8 cannot hold."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def kind_of(code: str) -> Kind:
    return cast(Kind, code.partition(".")[0])


@dataclass(frozen=True)
class Finding:
    """One fault. `file` and `line` are the user's, never ours. Lines and columns count from 1."""

    code: str  # The rule that was broken, as `KIND.RULE`. Users' accept lists name it, so it must not change.
    severity: Severity
    problem: str  # What is wrong, in words.
    file: str | None = None
    line: int | None = None
    _: KW_ONLY
    # Two findings that say the same of one line are equal, whichever expression of that line gave them.
    column: int | None = field(default=None, compare=False)
    end_line: int | None = field(default=None, compare=False)
    end_column: int | None = field(default=None, compare=False)  # Just past the last character.
    cure: str = ""  # What to do about it, as whole sentences.
    related: tuple[Related, ...] = field(default=(), compare=False)
    values: Mapping[str, Any] = field(default_factory=dict, compare=False)  # Names and numbers, fit for JSON.
    # For an error: the run goes on to its end and is compared, so that it passes once the error is accepted.
    recoverable: bool = False

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"the code {self.code!r} does not start with a kind of finding")

    @property
    def kind(self) -> Kind:
        return kind_of(self.code)

    @property
    def stops(self) -> bool:
        """Whether it leaves the run without a right result."""
        return self.severity == "error" and not self.recoverable

    def of_output(self, name: str) -> Finding:
        return replace(self, values={**self.values, "output": name})

    @property
    def message(self) -> str:
        """The problem, and then the cure."""
        if not self.cure:
            return self.problem
        return f"{self.problem}\n    {self.cure}" if "\n" in self.problem else f"{self.problem}. {self.cure}"

    def __str__(self) -> str:
        label = self.kind if self.severity == "error" else f"{self.kind}, warning"
        return f"[{label}] {self.with_source()}"

    def with_source(self) -> str:
        """The message, and then the place and its source line."""
        text = _with_short_paths(self.message)
        if self.file and self.line:
            source = line_of(self.file, self.line).strip()
            source = source if len(source) <= _MAX_QUOTED else f"{source[:_MAX_QUOTED]} ..."
            text += f"\n  at {_with_short_paths(self.file)}:{self.line}" + (f"\n    {source}" if source else "")
        return printable(text)

    def to_json(self) -> dict[str, Any]:
        record = {each.name: getattr(self, each.name) for each in fields(self)}
        related = [place._asdict() for place in self.related]
        return {"kind": self.kind, "message": self.message, **record, "related": related, "values": dict(self.values)}

    @classmethod
    def from_json(cls, record: Mapping[str, Any]) -> Finding:
        known = {each.name: record[each.name] for each in fields(cls)}
        known["related"] = tuple(Related(**place) for place in record["related"])
        return cls(**known)


def _with_short_paths(text: str) -> str:
    """Each path below the working folder becomes relative to it."""
    with suppress(FileNotFoundError):  # That folder has been removed.
        return re.sub(rf"(?<![^\s(]){re.escape(os.getcwd())}/", "", text)
    return text


def errors_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: finding.severity != "error")


def render(findings: Iterable[Finding]) -> str:
    return "\n".join(map(str, errors_first(findings)))


class Fault(Exception):
    """Raised by a rule or by a running op, which does not know the user's line. Whoever catches it does."""

    def __init__(self, code: str, problem: str, origin: int = 0, **details: Unpack[Details]) -> None:
        super().__init__(f"{problem}. {details['cure']}" if details.get("cure") else problem)
        self.code, self.kind, self.problem = code, kind_of(code), problem
        self.details = details
        self.origin = origin  # Of the undefined element that caused it, if one did.
        self.cause: Finding | None = None  # An earlier place that is to blame too.
        self.node: ast.expr | None = None  # The innermost expression, when the front end raises it.

    @property
    def message(self) -> str:
        return str(self)

    def at(self, file: str | None, line: int | None, severity: Severity = "error") -> Finding:
        return Finding(self.code, severity, self.problem, file, line, **self.details)


class CaseError(Exception):
    """A case cannot go on. The runner turns this into a failed result; a direct call of a kernel lets it rise."""

    def __init__(self, findings: Iterable[Finding], device: str | None = None) -> None:
        self.findings = list(findings)
        self.device = device  # What it was running on, if it got that far.
        super().__init__(self.findings)

    def __str__(self) -> str:
        return render(self.findings)


@contextmanager
def blaming(code: str, what: str, fallback: Place = (None, None)) -> Iterator[None]:
    """Turn an exception in the user's own Python into a `CaseError` on the user's line, which says `what` raised it."""
    try:
        yield
    except CaseError:
        raise
    except (Exception, SystemExit) as error:
        place = parser_place(error) or user_place(reversed(list(traceback.walk_tb(error.__traceback__))))
        problem = f"{what} raised {type(error).__name__}: {error}"
        raise CaseError([Finding(code, "error", problem, *(place if place[0] else fallback))]) from None
