"""Turns what the real toolchain raises into findings. It has few error classes, so most of this goes by wording."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from harness.core.blame import Place, parser_place
from harness.core.finding import CaseError, Finding, Kind
from harness.core.rings import RING_VARIABLES

# The first row that matches the exception's class name and text decides. No match is a `syntax` finding.
_KINDS: list[tuple[str, Kind]] = [
    (r"InternalError|AssertionError|Internal error", "crash"),
    (r"timed out", "timeout"),
    (r"UnsupportedFeatureError|NotImplementedError|ModuleNotFoundError|ImportError|FileNotFoundError", "unsupported"),
    (r"exceeds? .*\b(limit|capacity)\b|\boverflow\b", "capacity"),
    (r"\b(mis|un)?align(ed|ment)\b|\bmultiple of\b", "alignment"),
    (r"\bdtypes?\b|\bdata ?types?\b", "dtype"),
    (r"@pl\.jit function .*\barguments?\b", "signature"),
]
_NATIVE_TRACE = re.compile(r"\n+(?:Check failed:|C\+\+ Traceback|No stack trace available).*", re.DOTALL)
_PLACE = re.compile(r'(?:\[|\bat |Location: |loc\(")([^\[\]"\n]+?\.py)"?:([0-9]+):-?[0-9]+')

_WINDOW, _HEAP, _POOL = RING_VARIABLES
# The runtime's status is minus its code. It logs a banner too, which is all that is left when it aborts.
_RUNTIME_FAULTS: list[tuple[str, Kind, str]] = [
    (r"code -3\b|Task (Ring Full|Window Exhausted)", "ring", f"the task window is full: raise {_WINDOW}"),
    (r"Scope Deadlock", "ring", f"one scope has more tasks than the window: raise {_WINDOW}, or split the scope"),
    (r"code -2\b|Heap Exhausted", "ring", f"the heap is full: raise {_HEAP}"),
    (r"Fanin Capacity", "ring", "one task waits for too many others; this limit is built into the runtime"),
    (r"code -4\b|(Dependency|Spill) Pool Deadlock", "ring", f"there are too many edges: raise {_POOL}"),
    (r"code -11\b|TensorMap Entry Pool", "ring", "too many live writers; this limit is built into the runtime"),
    (r"code -104\b", "ring", "too many tasks are ready at once; this limit is built into the runtime"),
    (r"code -100\b", "deadlock", "the scheduler made no progress"),
    (r"code -8\b", "deadlock", "the orchestrator waited in vain for a tensor"),
]


@contextmanager
def diagnosing(fallback: Place) -> Iterator[None]:
    """Raise whatever the toolchain raises inside as a `CaseError`, at `fallback` if it names no line."""
    try:
        yield
    except CaseError:
        raise
    except Exception as error:
        raise CaseError(_finding(error, text, fallback) for text in _split(str(error))) from None


def _split(text: str) -> list[str]:
    """One text for each fault of a verifier's report or of code generation's table."""
    if (details := re.search(r"Full details: (.*codegen_errors\.txt)", text)) and Path(details[1]).is_file():
        # The table wraps its cells in the middle of words and paths. The file has them whole.
        _, *parts = re.split(r"(?m)^  \[([^\]\n]+)\]$", Path(details[1]).read_text(errors="replace"))
        if parts:
            return [f"{name}: {fault.strip()}" for name, fault in zip(parts[::2], parts[1::2], strict=True)]
    report = re.findall(r"(?ms)^\[[0-9]+\] ERROR - (.*?)(?:\n  Error Code:|\n\n|\Z)", text)
    return [re.sub(r"\n  Message:", ":", fault) for fault in report] or [text]


def _finding(error: Exception, text: str, fallback: Place) -> Finding:
    text = _NATIVE_TRACE.sub("", text).strip()
    places = _PLACE.findall(text)
    place = parser_place(error) or ((places[0][0], int(places[0][1])) if places else fallback)
    words = _PLACE.sub("", f"{type(error).__name__} {text}")  # A path may hold any word.
    kind: Kind = next((kind for pattern, kind in _KINDS if re.search(pattern, words)), "syntax")
    lines = [f"PyPTO raised {type(error).__name__}: {text}", getattr(error, "hint", None)]
    return Finding(kind, "error", "\n".join(map(str, filter(None, lines))), *place)


def name_runtime_fault(finding: Finding) -> Finding:
    """A worker's finding, with its true kind if the task runtime said why it stopped."""
    for pattern, kind, words in _RUNTIME_FAULTS:
        if re.search(pattern, finding.message):
            return replace(finding, kind=kind, message=f"{words}\n{finding.message}")
    return finding
