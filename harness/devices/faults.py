"""The finding for each way in which a job in the worker can go wrong, with the user's part of its stack."""

import linecache
import re
import signal
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from harness.core.finding import Finding
from harness.core.source import Place, is_ours, is_users
from harness.devices.discovery import Device, explain_codes, runtime_report

_SHOWN = 20


class StackFrame(NamedTuple):
    file: str
    line: int
    function: str


def _parse_dump(dump: str) -> list[StackFrame]:
    """The stack in faulthandler's text, of the thread that faulted or else the main one. Innermost frame last."""
    threads = dump.partition("Extension modules")[0].strip().split("\n\n")
    thread = next((text for text in threads if "Current thread" in text), threads[-1])
    frames = re.findall(r'^  File "(.*)", line (\d+) in (.*)$', thread, re.MULTILINE)
    return [StackFrame(_unescape(file), int(line), _unescape(name)) for file, line, name in reversed(frames)]


def _unescape(text: str) -> str:
    return re.sub(r"\\(x\w{2}|u\w{4}|U\w{8})", lambda match: chr(int(match[1][1:], 16)), text)


def _users_place(frames: Sequence[StackFrame]) -> Place:
    return next(((frame.file, frame.line) for frame in reversed(frames) if is_users(frame.file)), (None, None))


def _render_stack(frames: Sequence[StackFrame]) -> str:
    shown = [frame for frame in frames if not is_ours(frame.file)][-_SHOWN:]
    lines = ["Stack, innermost last:"] if shown else []
    for file, line, function in shown:
        lines.append(f"  {file}:{line} in {function}")
        if source := linecache.getline(file, line).strip():
            lines.append(f"    {source}")
    return "\n".join(lines)


_CODE_OF_CLASS = {
    "OutOfMemoryError": "device.out-of-memory",
    "OutOfResources": "capacity.triton",  # Triton: shared memory or registers.
    "CompilationError": "syntax.triton",  # Triton.
    "NotImplementedError": "unsupported.not-implemented",
}
_NOT_BUILT = ("no kernel image is available", "invalid device function")
_SIGNAL_HINTS = {
    signal.SIGKILL: "Something outside killed it, perhaps the kernel for lack of memory.",
    signal.SIGSEGV: "It touched memory that is not its own.",
}
_MISSING_OP_HINT = (
    "The worker is another process. Register the op at the top level of a module, and import that module at the top "
    "of the test file or inside the callable."
)


@dataclass(frozen=True)
class Raised:
    classes: tuple[str, ...]  # The names of the exception's class and of its bases.
    text: str
    frames: list[StackFrame]
    spoiled: bool


def not_built(raised: Raised) -> bool:
    """Whether the launch failed because the binary has no code for this chip."""
    return any(words in raised.text for words in _NOT_BUILT)


def _quoted(heading: str, lines: Sequence[str]) -> str:
    return "\n".join([heading, *(f"  {line[:400]}" for line in lines)]) if lines else ""


@dataclass
class JobState:
    """Where a job was when it went wrong."""

    device: Device
    phase: str = "start"
    stderr: str = ""

    def raised(self, raised: Raised) -> Finding:
        code = next((_CODE_OF_CLASS[name] for name in raised.classes if name in _CODE_OF_CLASS), "crash.exception")
        if not_built(raised):
            code, what = "unsupported.not-built", f"the binary was not built for {self.device.arch}"
        elif raised.spoiled or self._codes(raised.text):
            code, what = "device.failed", "the device failed"
        else:
            what = "an exception was raised"
        hint = _MISSING_OP_HINT if "_OpNamespace" in raised.text else ""
        return self._finding(code, what, raised.frames, raised.text, hint)

    def died(self, status: int | None, dump: str) -> Finding:
        if status is None:
            what = "the worker was lost with the process that keeps it"
        elif status < 0:
            names = {member.value: member.name for member in signal.Signals}
            what = f"the worker died of {names.get(-status, f'signal {-status}')}"
        else:
            what = f"the worker exited with status {status}"
        hint = next((text for number, text in _SIGNAL_HINTS.items() if status == -number), "")
        return self._finding("crash.worker-died", what, _parse_dump(dump), hint, self._last_words())

    def hung(self, limit: float, dump: str) -> Finding:
        what = f"no result after {limit:g} s"
        finding = self._finding("timeout.worker", what, _parse_dump(dump), "The worker was killed.", self._last_words())
        return replace(finding, cure="If the case is only slow, raise --case-timeout.")

    def _codes(self, text: str) -> str:
        """On a GPU or the host, six digits are just a number, unless they are called a code."""
        return explain_codes(text, named_only=self.device.family != "ascend")

    def _last_words(self) -> str:
        report = runtime_report(self.stderr)
        return _quoted("Last lines on stderr:", [line for line in self.stderr.splitlines()[-10:] if line not in report])

    def _finding(self, code: str, what: str, frames: Sequence[StackFrame], *details: str) -> Finding:
        parts = [f"{what} in phase '{self.phase}' on {self.device}", *details]
        parts.append(_quoted("The runtime logged:", runtime_report(self.stderr)))
        parts += [self._codes("\n".join(details)), _render_stack(frames)]
        values = {"phase": self.phase, "device": str(self.device)}
        return Finding(code, "error", "\n".join(filter(None, parts)), *_users_place(frames), values=values)
