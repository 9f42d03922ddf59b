"""`--probe`: takes the values of each test, and shows them at the end."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from harness.debug.probes import Probed, Prober, ProbeRequest, save_probed, show
from harness.report.facts import Facts
from harness.session.observer import Conclusion, Observer
from harness.session.options import Options
from harness.sim.listeners import listening

MAX_TESTS_SHOWN = 20


class Probes(Observer):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._limit, self._folder = options["probe-limit"], options.path("probe-save")
        if not options["probe"]:
            raise ValueError("--probe-save needs a --probe FILE:LINE")
        if self._limit < 1:
            raise ValueError(f"--probe-limit must be 1 or more, not {self._limit}")
        self._probes = [ProbeRequest.parse(text) for text in options["probe"]]
        self._kept: list[Probed] = []
        self._prober = Prober(self._probes, lambda _, probed: self._kept.append(probed), self._limit)
        self._shown: dict[str, list[str]] = {}  # By test.

    def watching(self) -> AbstractContextManager[object]:
        return listening(self._prober)

    def take(self, test: str) -> Any:
        """The text, and what is known of each probe."""
        self.stop_reason = "a probe is wrong" if self._has_error() else ""
        kept, self._kept = self._kept, []
        lines = [line for probed in kept for line in show(probed)]
        for probe, count in self._prober.counts.items():
            if count > self._limit:
                lines.append(f"{probe.text}: {count - self._limit} more. Add a condition, or raise --probe-limit")
        self._prober.counts.clear()
        if kept and self._folder:
            lines.append(f"saved in {save_probed(self._folder, test, kept)}")
        known = [
            [probe.matched, sorted(probe.offered), sorted(probe.files_seen), probe.error, probe.was_shown]
            for probe in self._probes
        ]
        return lines, known

    def _has_error(self) -> bool:
        return any(probe.error for probe in self._probes)

    def prepare(self) -> None:
        try:
            if self._folder:
                self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(f"--probe-save needs a folder: {error}") from None

    def merge(self, test: Facts, parts: Sequence[Any]) -> None:
        for lines, known in parts:
            if lines:
                self._shown.setdefault(test.nodeid, []).extend(lines)
            for probe, (matched, offered, files, error, was_shown) in zip(self._probes, known, strict=True):
                probe.matched |= matched
                probe.was_shown |= was_shown
                probe.offered.update(offered)
                probe.files_seen.update(files)
                probe.error = probe.error or error

    def finish(self, *, interrupted: bool, verbose: bool) -> Conclusion:
        said = Conclusion("pto-harness probes")
        for nodeid, shown in list(self._shown.items())[:MAX_TESTS_SHOWN]:
            said.lines += [nodeid, *(f"  {line}" for line in shown)]
        if len(self._shown) > MAX_TESTS_SHOWN:
            said.lines.append(f"{len(self._shown) - MAX_TESTS_SHOWN} more tests have values. Choose tests with -k")
        for probe in self._probes:
            fault = probe.fault()
            if not (fault or probe.was_shown):
                when = " with that condition true" * bool(probe.condition)
                said.lines.append(f"{probe.text}: the line never ran{when}")
            if fault and (self._has_error() or not interrupted):  # Else the run may not have come to the probed kernel.
                said.usage_errors.append(fault)
        return said
