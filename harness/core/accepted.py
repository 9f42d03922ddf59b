"""Findings that a team has chosen to live with, and a tally of which of them still occur.

Users write an acceptance as a comment in a kernel's source, or as an entry of a TOML list.
"""

from __future__ import annotations

import ast
import io
import os
import re
import tokenize
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from harness.core.ambient import Ambient
from harness.core.finding import KINDS, CaseError, Finding
from harness.core.names import choose
from harness.core.source import Place, known_lines

# These say that the machine or the test broke. Accepting one would hide every later fault of the kernel.
_NEVER = ("crash", "timeout", "device", "golden")


@dataclass(frozen=True)
class Acceptance:
    kind: str
    reason: str
    file: str  # The kernel's file, with links resolved.
    lines: frozenset[int]  # Those whose findings it accepts. Empty if what it names is no longer there.
    functions: frozenset[int]  # All lines of the functions around them: a run that touches one would meet the finding.
    rule: str = ""  # The code that the finding must have, if it names one.
    message: str = ""  # Text that the finding's message must contain.
    entry: str = ""  # Which entry of which list it is. Empty for a comment.


def _kind_and_rule(word: str) -> tuple[str, str]:
    """`word` is a kind, which names no rule, or a finding's code. Raises ValueError."""
    code = word.strip().lower()
    kind = code.partition(".")[0]
    if kind in _NEVER:
        raise ValueError(f"a `{kind}` finding cannot be accepted, as it is no fault of a kernel line")
    choose("kind of finding", kind, [each for each in KINDS if each not in _NEVER])
    return kind, "" if code == kind else code


@lru_cache(maxsize=64)
def functions_of(text: str) -> list[tuple[str, range]]:
    """The name and the lines of each function of a Python source, the smallest first. Raises SyntaxError."""
    found = [
        (node.name, range((node.decorator_list[0] if node.decorator_list else node).lineno, (node.end_lineno or 0) + 1))
        for node in ast.walk(ast.parse(text))
        if isinstance(node, ast.FunctionDef)
    ]
    return sorted(found, key=lambda function: len(function[1]))


def function_around(text: str, line: int) -> tuple[str, range]:
    """The innermost one. A line outside any function stands for itself, with no name."""
    return next((function for function in functions_of(text) if line in function[1]), ("", range(line, line + 1)))


_OPENING = re.compile(r"#\s*pto[-_]harness\s*:?\s*accept(?:ed)?\b(.*)", re.IGNORECASE)
_FORM = "# pto-harness: accept KIND: REASON"


@lru_cache(maxsize=256)
def read_comments(file: str, text: str) -> tuple[list[Acceptance], list[Finding]]:
    """The acceptances, and a finding for each comment that starts as one and cannot be read."""
    if not _OPENING.search(text):
        return [], []
    found, malformed = [], []
    for comment, at, lines in _comments(text):
        if not (opening := _OPENING.search(comment)):
            continue
        words, _, reason = opening[1].partition(":")
        try:
            if not words.strip() or not reason.strip():
                raise ValueError(f"an accepted finding needs a kind and a reason: write `{_FORM}`")
            kinds = [_kind_and_rule(word) for word in words.split(",")]
        except ValueError as error:
            malformed.append(Finding("syntax.accept-comment", "error", str(error), file, at))
            continue
        around = frozenset(function_around(text, lines[0])[1])
        found += [Acceptance(kind, reason.strip(), file, frozenset(lines), around, rule) for kind, rule in kinds]
    return found, malformed


def _comments(text: str) -> Iterator[tuple[str, int, range]]:
    """Each comment with its own line, and the lines that it is about.

    A comment on a line of its own is about the next line of code. One that ends a statement is about all the
    statement's lines, since a formatter moves it there when it wraps a long line.
    """
    waiting: list[tokenize.TokenInfo] = []
    statement_start = last_code_line = 0
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        line = token.start[0]
        if token.type == tokenize.COMMENT:
            waiting.append(token)
        elif token.type in (tokenize.NEWLINE, tokenize.NL):
            if waiting and line == last_code_line:
                first = statement_start if token.type == tokenize.NEWLINE else line
                yield waiting.pop().string, line, range(first, line + 1)
            if token.type == tokenize.NEWLINE:
                statement_start = 0
        elif token.type not in (tokenize.INDENT, tokenize.DEDENT):
            yield from ((comment.string, comment.start[0], range(line, line + 1)) for comment in waiting)
            waiting.clear()
            statement_start, last_code_line = statement_start or line, token.end[0]


FILE_NAME = "pto-accepted.toml"
VERSION = 1
_KEYS = dict.fromkeys(("kind", "rule", "file", "reason", "function", "code", "message"), str) | {"line": int}


def find_listing(folder: Path) -> Path | None:
    """The nearest list of accepted findings, in `folder` or above it."""
    return next((each / FILE_NAME for each in (folder, *folder.parents) if (each / FILE_NAME).is_file()), None)


def read_listing(path: Path) -> list[Acceptance]:
    """Raises ValueError, with the place of the fault."""
    import tomli

    try:
        entries = _entries(tomli.loads(path.read_text(encoding="utf-8-sig")))
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text, as TOML must be: save it as UTF-8") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    found = []
    for number, entry in enumerate(entries, 1):
        try:
            found.append(_read_entry(entry, path.parent, f"entry {number} of {path.name}"))
        except ValueError as error:
            raise ValueError(f"{path}, entry {number}: {error}") from None
    return found


def _entries(document: dict[str, Any]) -> list[dict[str, Any]]:
    for key in document:
        choose("key", key, ("version", "accept"))
    if document.get("version", VERSION) != VERSION:
        raise ValueError(f"this pto-harness reads `version = {VERSION}`, not {document['version']!r}")
    entries = document.get("accept", [])
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError("start each entry with the line `[[accept]]`, in double brackets")
    return entries


def _read_entry(entry: dict[str, Any], folder: Path, name: str) -> Acceptance:
    for key, value in entry.items():
        if type(value) is not _KEYS[choose("key", key, _KEYS)]:
            raise ValueError(f"`{key}` must be {'a number' if key == 'line' else 'text in quotes'}, not {value!r}")
    given = {key: value.strip() if isinstance(value, str) else value for key, value in entry.items()}
    for key in ("rule" if "rule" in given else "kind", "file", "reason", *given):
        if not given.get(key):
            raise ValueError(f"`{key}` is {'empty' if key in given else 'missing'}")
    if not given.keys() & {"function", "code", "line"}:
        raise ValueError("say where in the file, with `code`, `function` or `line`, so that a new fault still fails")
    kind, rule = _kind_and_rule(given.get("rule") or given["kind"])
    if "kind" in given and _kind_and_rule(given["kind"])[0] != kind:
        raise ValueError(f"the rule {given['rule']!r} is not of the kind {given['kind']!r}")
    file = (folder / given["file"].replace("\\", "/")).resolve()
    lines, functions = _lines(file, given) if file.is_file() else (frozenset(), frozenset())
    return Acceptance(kind, given["reason"], str(file), lines, functions, rule, given.get("message", ""), name)


def _lines(file: Path, entry: dict[str, Any]) -> tuple[frozenset[int], frozenset[int]]:
    """The lines that meet all that the entry says, and those of the functions around them."""
    try:
        with tokenize.open(file) as source:
            text = source.read()
        named = [span for name, span in functions_of(text) if name == entry.get("function")]
    except (OSError, SyntaxError, ValueError) as error:
        raise ValueError(f"{file} cannot be read as Python: {error}") from None
    code = "".join(entry.get("code", "").split())  # Spaces do not count, so that a formatter changes nothing.
    lines = [
        number
        for number, line in enumerate(text.split("\n"), 1)
        if code in "".join(line.split())
        and entry.get("line", number) == number
        and ("function" not in entry or any(number in span for span in named))
    ]
    functions = {function_around(text, line) for line in lines}
    names = sorted({name for name, _ in functions if name})
    if "function" not in entry and len(names) > 1:
        raise ValueError(f"its `code` is in several functions ({', '.join(names)}): add `function` to say which")
    return frozenset(lines), frozenset(line for _, span in functions for line in span)


# Accepted by either name, memory that nothing wrote reads as zeros, wherever it ends up.
UNDEFINED = ("unwritten", "uninitialized")

Tally = dict[Acceptance, bool]  # Each acceptance whose kernel ran, and whether its finding occurred.


@dataclass
class _State:
    listed: Sequence[Acceptance] = ()
    tally: Tally = field(default_factory=dict)


_STATE = Ambient(_State())


@contextmanager
def using(listed: Sequence[Acceptance]) -> Iterator[Tally]:
    """Accept these as well as what comments accept. Gives a new tally, which its owner may clear at any time."""
    with _STATE.using(_State(listed), all_threads=True):
        yield _STATE.get().tally


_resolved = lru_cache(maxsize=1024)(lambda file, folder: str(Path(folder, file).resolve()))


def _read(file: str) -> tuple[list[Acceptance], list[Finding]]:
    path = file if file.startswith("<") else _resolved(file, os.getcwd())
    comments, malformed = read_comments(path, "".join(known_lines(file)))
    return [*comments, *(each for each in _STATE.get().listed if each.file == path)], malformed


def in_file(file: str) -> list[Acceptance]:
    """Raises `CaseError` if one of the file's comments is malformed."""
    acceptances, malformed = _read(file)
    if malformed:
        raise CaseError(malformed)
    return acceptances


def covering(finding: Finding) -> list[Acceptance]:
    kinds = UNDEFINED if finding.kind in UNDEFINED else (finding.kind,)
    return [
        each
        for each in (_read(finding.file)[0] if finding.file else ())
        if (each.rule == finding.code if each.rule else each.kind in kinds)
        and finding.line in each.lines
        and _words(each.message) in _words(finding.message)
    ]


def _words(text: str) -> str:
    """The text without capitals and the marks between clauses, which differ where a cure is its own sentence."""
    return re.sub(r"[.;:,]?\s+", " ", text).casefold()


def sift(findings: Iterable[Finding]) -> list[Finding]:
    """The findings that are not accepted. The accepted ones are counted."""
    left = []
    for finding in findings:
        if acceptances := covering(finding):
            _STATE.get().tally.update(dict.fromkeys(acceptances, True))
        else:
            left.append(finding)
    return left


def ran(places: Iterable[Place]) -> None:
    """Note that the code at these places ran to its end. If it had a finding, that would have been seen."""
    lines: dict[str, set[int | None]] = {}
    for file, line in places:
        if file:
            lines.setdefault(file, set()).add(line)
    for file, numbers in lines.items():
        for each in in_file(file):
            if not each.functions.isdisjoint(numbers):
                _STATE.get().tally.setdefault(each, False)


def _one_fault(finding: Finding, findings: Sequence[Finding]) -> list[Finding]:
    """The findings that tell of the same fault as `finding`. Accepting one of them accepts them all.

    A wrong output is told in several: the output, its last store, the cause. Any other finding stands alone.
    """

    def wrong_output(each: Finding) -> str | None:
        return each.values.get("output") if (each.kind, each.severity) == ("mismatch", "error") else None

    output = wrong_output(finding)
    return [finding] if output is None else [each for each in findings if wrong_output(each) == output]


def _reasons(finding: Finding, findings: Sequence[Finding]) -> list[str]:
    return [acceptance.reason for each in _one_fault(finding, findings) for acceptance in covering(each)]


def excuse(findings: Sequence[Finding], strict: bool) -> str | None:
    """For a run that ended without a right result: if only accepted findings are to blame, their reasons."""
    blamed = [(each.kind, _reasons(each, findings)) for each in findings if strict or each.severity == "error"]
    if not blamed or not all(reasons for _, reasons in blamed):
        return None
    sift(findings)
    return "; ".join(dict.fromkeys(f"accepted [{kind}]: {reasons[0]}" for kind, reasons in blamed))


def left_to_report(findings: Sequence[Finding], strict: bool) -> list[Finding]:
    """A run's last findings, less the accepted ones; but those stay if they alone kept it from a right result."""
    malformed = [each for finding in findings if finding.file for each in _read(finding.file)[1]]
    findings = [*dict.fromkeys(each for each in malformed if each not in findings), *findings]
    if any(each.stops for each in findings) and excuse(findings, strict):
        return findings
    return [each for each in sift(findings) if not _reasons(each, findings)]
