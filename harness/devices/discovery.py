"""Which devices this host has, which of them a platform and `--device` select, and what their error codes mean."""

import functools
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from harness.core.finding import CaseError, Finding

Family = Literal["ascend", "cuda", "cpu"]

MAX_DEVICE_ID = 1023
DRIVER_TIMEOUT = 120.0
DEVICE_NODES = Path("/dev")
FAMILIES: dict[str, Family] = {"a2a3": "ascend", "a5": "ascend", "npu": "ascend", "cuda": "cuda"}
NOUNS: dict[Family, str] = {"ascend": "Ascend card", "cuda": "CUDA GPU"}
_CURES = {
    "ascend": "On a host with cards, load CANN's environment first: source /usr/local/Ascend/cann/set_env.sh",
    "cuda": "On a host with a GPU, check that nvidia-smi lists it and that CUDA_VISIBLE_DEVICES does not hide it",
}
# By the start of the name. Plain `Ascend910B`, with no digit after it, is a chip of the first generation.
_ASCEND_ARCHS = {"Ascend910B[0-9]": "a2a3", "Ascend910_93": "a2a3", "Ascend910_95": "a5", "Ascend950": "a5"}


class DeviceError(CaseError):
    """A device that was asked for is absent, or its driver does not answer."""

    def __init__(self, problem: str) -> None:
        super().__init__([Finding("device.unavailable", "error", problem)])

    def __str__(self) -> str:
        return self.findings[0].problem


@dataclass(frozen=True)
class Device:
    family: Family
    index: int  # As this process numbers it, after CUDA_VISIBLE_DEVICES or ASCEND_RT_VISIBLE_DEVICES.
    name: str
    arch: str
    lock_name: str | None  # The same in every process of the host, however it numbers the device. None: no lock.

    def __str__(self) -> str:
        if self.family == "cpu":
            return f"cpu:{self.index}" if self.lock_name else "cpu"
        return f"{self.family}:{self.index} ({self.name}, {self.arch})"


HOST = Device("cpu", 0, "cpu", "cpu", None)


def parse_device_ids(text: str) -> tuple[int, ...]:
    """`0`, `4-7` or `0,2-4`, in the order given and without repeats."""
    ids: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", part)
        if not match:
            raise ValueError(f"bad device list {text!r}: {part.strip()!r} is no id or range. Write 0, 4-7 or 0,2-4")
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise ValueError(f"bad device list {text!r}: the range {first}-{last} runs backwards")
        if last > MAX_DEVICE_ID:
            raise ValueError(f"bad device list {text!r}: {last} is above the highest id, {MAX_DEVICE_ID}")
        ids += range(first, last + 1)
    return tuple(dict.fromkeys(ids))


def find_devices(platform: str, ids: Sequence[int] | None = None) -> list[Device]:
    """The devices that cases of `platform` may use: those of `ids`, or all. Never empty.

    The host is shared freely, unless `cpu` comes with ids: each is then a slot, leased as a card is.
    """
    family = FAMILIES.get(platform)
    if family is None:
        slots = ids if platform == "cpu" else None
        return [replace(HOST, index=index, lock_name=f"cpu-{index}") for index in slots or ()] or [HOST]
    present, why_none = discover(family)
    if not present:
        raise DeviceError(f"platform {platform} needs a card, and {why_none}")
    listing = ", ".join(map(str, present))
    if absent := [index for index in ids or () if index >= len(present)]:
        raise DeviceError(f"there is no {NOUNS[family]} {', '.join(map(str, absent))}. This host has {listing}")
    chosen = [present[index] for index in ids] if ids else list(present)
    if platform in _ASCEND_ARCHS.values() and any(device.arch != platform for device in chosen):
        raise DeviceError(f"platform {platform} needs an {platform} card. This host has {listing}")
    return chosen


@functools.cache
def discover(family: Family) -> tuple[tuple[Device, ...], str]:
    """Every device of a family, and the words to use if there is none."""
    try:
        answers, cause = ask_driver(f"list-{family}"), "the driver lists none"
    except DeviceError as error:
        answers, cause = [], str(error)
    describe = _gpu if family == "cuda" else _card
    devices = tuple(describe(index, **answer) for index, answer in enumerate(answers))
    return devices, f"no {NOUNS[family]} was found ({cause}). {_CURES[family]}"


def ask_driver(*question: str) -> list[dict[str, str]]:
    """An answer stands even if the driver then crashes or hangs as it shuts down. Raises DeviceError."""
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("drivers.py")), *question]
    try:
        done = subprocess.run(command, capture_output=True, timeout=DRIVER_TIMEOUT)
    except subprocess.TimeoutExpired as late:
        output, cause = late.stdout or b"", f"the driver did not answer in {DRIVER_TIMEOUT:g} s"
    else:
        output, last_words = done.stdout, done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        cause = last_words or f"the driver ended its caller with status {done.returncode}"
    answers = [line for line in output.splitlines() if line.startswith(b"[{") or line == b"[]"]
    if not answers:
        raise DeviceError(f"{cause}\n{explain_codes(cause)}".strip())
    found: list[dict[str, str]] = json.loads(answers[-1])
    return found


def _gpu(index: int, name: str, arch: str, uuid: str) -> Device:
    return Device("cuda", index, name, arch, f"cuda-{uuid}")


def _card(index: int, name: str) -> Device:
    arch = next((arch for start, arch in _ASCEND_ARCHS.items() if re.match(start, name)), "unknown")
    return Device("ascend", index, name, arch, f"ascend-{_physical_id(index)}")


def _physical_id(index: int) -> int:
    """Undo both renumberings of a card: the variable's, then a container's, whose nodes keep the host's numbers."""
    visible = [int(word) for word in re.findall("[0-9]+", os.environ.get("ASCEND_RT_VISIBLE_DEVICES", ""))]
    index = visible[index] if index < len(visible) else index
    suffixes = (node.name.removeprefix("davinci") for node in DEVICE_NODES.glob("davinci*"))
    nodes = sorted(int(suffix) for suffix in suffixes if suffix.isdecimal())
    return nodes[index] if index < len(nodes) else index


# After any of these the process's device context cannot be trusted.
CODES = {
    107001: "the device id is not one that this process can see. Check --device and ASCEND_RT_VISIBLE_DEVICES.",
    107022: "a task was aborted because of an earlier fault on the card. Look for the first error on that card.",
    207001: "device memory could not be allocated. The case is too large for what is free, someone else holds the "
    "card's memory, or the driver had just stopped a stuck task.",
    507000: "an internal error of the runtime library, often the aftermath of a task that the watchdog stopped.",
    507014: "an AI Core ran past its time limit: a kernel that never ends, or one waiting on a flag that nobody sets.",
    507015: "an AI Core faulted, most often on an address outside a tensor or an on-chip buffer, or a misaligned one.",
    507017: "the AI CPU, which runs the orchestration and the scheduler, ran past its time limit.",
    507018: "the AI CPU, which runs the orchestration and the scheduler, stopped with an error. This one code hides "
    "several causes: a full task window, heap or dependency pool, a barrier that not every core reaches, or a kernel "
    "that hangs or faults. PyPTO's runtime logs which as `orch_error_code` or `sched_error_code`, if it can.",
    507046: "the host gave up waiting for the stream: the work on the card hung or is very slow.",
    507899: "an internal error of the driver. It nearly always follows an earlier fault on the card, and does not mean "
    "that memory ran out. If it lasts, the card needs a reset.",
}
_RUNTIME_REPORT = re.compile(r"(orch|sched)_error_code=[0-9]|sub_class=\S|(?<!ACL )error (detail|hint):|FATAL[:(]")


def runtime_report(stderr: str) -> list[str]:
    """The lines in which PyPTO's runtime says why it stopped. The first ones, as the rest is their aftermath."""
    return [line for line in stderr.splitlines() if _RUNTIME_REPORT.search(line)][:8]


def explain_codes(text: str, *, named_only: bool = False) -> str:
    """A line for each known code in `text`, in the order of first mention. Empty if there is none.

    With `named_only`, a number counts only on a line that speaks of a code, an error or a failure before it.
    """
    lines = re.findall(r"(?i)\b(?:code|error|failed|rc|ret)\b.*", text) if named_only else [text]
    numbers = re.findall(r"(?<![\w.])[0-9]{6}(?!\w|\.[0-9])", "\n".join(lines))
    return "\n".join(f"Ascend code {code}: {CODES[code]}" for code in dict.fromkeys(map(int, numbers)) if code in CODES)
