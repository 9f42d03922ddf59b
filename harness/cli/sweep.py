"""`pto-harness sweep PATH --set NAME=a,b,c`: try every combination, and rank those that pass by estimated time."""

from __future__ import annotations

import argparse
import itertools
import json
import math
import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.cli import refusing
from harness.core.files import replace_text
from harness.core.finding import printable
from harness.core.host import usable_cores
from harness.core.names import choose
from harness.core.platforms import ALL_PLATFORM_IDS, SIM_PLATFORM_IDS, arch_of
from harness.costs.counts import ERROR, READ, WRITTEN, Cost, microseconds
from harness.engines import real_toolchain_present
from harness.session import variant
from harness.session.forks import ScriptRun, ScriptServer
from harness.session.options import OPTIONS, Options
from harness.session.script import Script

TAKES_EXTRA = True
MAX_COMBINATIONS = 256
_PYTEST_REFUSED = (4, 5)  # Its exit statuses for a wrong option, and for no test.
_DAY = 86_400.0
_MAX_REASON = 160  # Characters in the table.
_PASSED_ON = ("platform", "device", "runtime", "seed", "case-timeout", "strict-findings", "accepted")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s PATH --set NAME=a,b,c [--set ...] [options] [-- ARGS]"
    parser.epilog = "ARGS go to the script, or to pytest."
    parser.add_argument("path", metavar="PATH", help="a script, a test file, or a test as pytest names it")
    parser.add_argument(
        "--set",
        action="append",
        required=True,
        metavar="NAME=a,b,c",
        help="values for a constant of a module, an entry of params or a pl.constexpr",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the table to this file too")
    parser.add_argument("-k", metavar="EXPRESSION", help="choose among the file's tests, as pytest does")
    parser.add_argument("-n", type=int, metavar="N", help="variants to run at once (one for each core)")
    parser.add_argument("--time-best", type=int, default=3, metavar="N", help="on a card, time this many (%(default)s)")
    for name in _PASSED_ON:
        parser.add_argument(f"--{name}", dest=name, **OPTIONS[name].declaration())


@dataclass
class VariantResult:
    settings: dict[str, str]  # Each value as Python text.
    reason: str = ""  # Why it did not pass.
    cost: Cost | None = None
    tests_passed: int = 0
    measured_us: float | None = None

    @property
    def estimated_us(self) -> float | None:
        return self.cost.estimated_us if self.cost and not (self.reason or self.cost.no_estimate) else None

    def rank(self) -> tuple[bool, float, float]:
        """With no estimate, as on a5, fewer bytes come first."""
        totals = self.cost.totals() if self.cost and not self.reason else {}
        moved = totals.get(READ, 0) + totals.get(WRITTEN, 0)
        return bool(self.reason), self.measured_us or math.inf, self.estimated_us or moved

    def plain(self) -> dict[str, Any]:
        estimated = self.cost if self.estimated_us is not None else None
        return {
            "settings": {name: variant.plain_value(text) for name, text in self.settings.items()},
            "passed": not self.reason,
            "reason": self.reason or None,
            "estimated_us": self.estimated_us,
            "floor_us": estimated and estimated.floor_us,
            "bound": estimated and estimated.bound,
            "measured_us": self.measured_us,
        }


def _combinations(settings: Sequence[str]) -> list[dict[str, str]]:
    choices: dict[str, list[str]] = {}
    for setting in settings:
        name, _, text = (part.strip() for part in setting.partition("="))
        if not all(map(str.isidentifier, name.split("."))) or not (values := variant.split_values(text)):
            raise ValueError(f"--set takes NAME=a,b,c with Python values, such as TILE=64,128, and not {setting!r}")
        choices[name] = list(dict.fromkeys([*choices.get(name, ()), *values]))
    if (count := math.prod(map(len, choices.values()))) > MAX_COMBINATIONS:
        raise ValueError(f"these values make {count:,} combinations, and the limit is {MAX_COMBINATIONS}")
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


class Sweep:
    """Each variant has a process of its own, forked from the server of the thread that waits for it."""

    def __init__(self, args: argparse.Namespace, scratch: Path, servers: ExitStack) -> None:
        self.args, self.scratch, self.servers, self.local = args, scratch, servers, threading.local()
        if not Path(args.path.partition("::")[0]).is_file():
            raise ValueError(f"there is no file {args.path!r}")
        if args.n is not None and args.n < 1:
            raise ValueError(f"-n takes 1 or more, not {args.n}")
        self.options = Options.read(vars(args), {}, Path.cwd(), Path.cwd())
        self.platform = choose("PyPTO platform", self.options["platform"], ALL_PLATFORM_IDS)
        self.options.run_config(self.platform)
        self.is_script = variant.is_script(args.path)
        if self.is_script and args.k:
            raise ValueError(f"-k chooses among tests, and {args.path} is a script")
        self.on_card = self.platform not in SIM_PLATFORM_IDS
        if self.on_card and (self.is_script or not real_toolchain_present()):
            why = "only cases can be timed on a card" if self.is_script else "the PyPTO toolchain is not installed"
            raise ValueError(f"{why}. To rank by the estimate alone, use --platform {self.platform}sim")
        if args.time_best < 0:
            raise ValueError(f"--time-best takes 0 or more, not {args.time_best}")
        self.arguments = [*(["-k", args.k] if args.k else []), *args.extra[args.extra[:1] == ["--"] :]]

    def _run(self, settings: dict[str, str], options: Options, *arguments: str) -> tuple[ScriptRun, dict[str, Any]]:
        if not hasattr(self.local, "server"):
            self.local.server = ScriptServer()
            self.servers.callback(self.local.server.close)
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        words = [*self.arguments, *arguments, *([] if self.is_script else options.words("--pto-"))]
        script = variant.script_for(folder, self.args.path, settings, words)
        watched = options.changed({"kernel-cost": True, "seed": options["seed"]})
        limit = options["case-timeout"] if self.is_script else _DAY  # pytest limits each case itself.
        ran = self.local.server.run(Script(script, [], watched), folder, os.environ, limit)
        told = variant.read_result(folder)
        if told.get("unused"):
            raise ValueError("; ".join(told["unused"]))
        if not (self.is_script or told) and ran.status in _PYTEST_REFUSED:
            raise ValueError(f"pytest ran no test:\n{ran.own_output.strip()[-600:]}")
        return ran, told

    def estimate(self, settings: dict[str, str]) -> VariantResult:
        simulator = f"{arch_of(self.platform)}sim"
        options = self.options.changed({"engine": "embedded", "platform": simulator})
        sharing = (
            [] if self.is_script else ["--pto-cache-goldens", f"--pto-golden-cache-dir={self.scratch / 'goldens'}"]
        )
        ran, told = self._run(settings, options, *sharing)
        parts = [Cost.from_plain(taken["Costs"]) for taken in ran.journal.observed if "Costs" in taken]
        reason = told.get("reason") or self._reason(ran) or ("" if parts else "no kernel ran to its end")
        return VariantResult(settings, reason, Cost.of_all(parts) if parts else None, told.get("passed", 0))

    def _reason(self, ran: ScriptRun) -> str:
        strict = self.options["strict-findings"]
        faults = [each for each in ran.journal.findings if each.severity == "error" or strict] * self.is_script
        if faults:
            return f"[{faults[0].kind}] {faults[0].problem.splitlines()[0]}"
        if ran.status is None:
            return "it ran past --case-timeout"
        last_words = ran.own_output.strip().rpartition("\n")[2]
        return ran.journal.raised or f"it ended with status {ran.status}: {last_words}" if ran.status else ""

    def time_on_card(self, row: VariantResult) -> None:
        times = Path(tempfile.mkdtemp(dir=self.scratch), "times.json")
        timing = ["--pto-kernel-bench", f"--benchmark-json={times}", f"--pto-baseline={times.with_name('baseline')}"]
        ran, told = self._run(row.settings, self.options.changed({"engine": "pypto"}), *timing)
        if reason := told.get("reason") or self._reason(ran):
            row.reason = f"on the card: {reason}"
        elif times.exists() and times.stat().st_size:
            row.measured_us = 1e6 * sum(each["stats"]["median"] for each in json.loads(times.read_text())["benchmarks"])

    def run(self, combinations: list[dict[str, str]]) -> list[VariantResult]:
        """The first variant runs alone. It shows a wrong name at once, and leaves its golden for the others."""
        rows: list[VariantResult] = []
        with ThreadPoolExecutor(self.args.n or usable_cores()) as threads:
            try:
                for batch in combinations[:1], combinations[1:]:
                    for row in threads.map(self.estimate, batch):
                        rows.append(row)
                        _say(f"[{len(rows)}/{len(combinations)}] {_settings(row)}: {_verdict(row)}")
                _fail_incomplete(rows)
                rows.sort(key=VariantResult.rank)
                if self.on_card:
                    for row in [row for row in rows if not row.reason][: self.args.time_best]:
                        _say(f"timing {_settings(row)} on the card")
                        threads.submit(self.time_on_card, row).result()
            finally:
                threads.shutdown(wait=False, cancel_futures=True)
                self.servers.close()
        return sorted(rows, key=VariantResult.rank)


def _fail_incomplete(rows: Sequence[VariantResult]) -> None:
    """A variant that skips tests does less work, and must not look faster for that."""
    passing = [row for row in rows if not row.reason]
    most = max((row.tests_passed for row in passing), default=0)
    for row in passing:
        if row.tests_passed < most:
            row.reason = f"it ran {row.tests_passed} of the {most} tests that another variant ran"


def _say(line: str) -> None:
    print(printable(line), file=sys.stderr, flush=True)


def _settings(row: VariantResult) -> str:
    return " ".join(f"{name}={value}" for name, value in row.settings.items())


def _verdict(row: VariantResult) -> str:
    return "failed" if row.reason else "passed"


def _table(rows: Sequence[VariantResult]) -> Iterator[str]:
    timed = any(row.measured_us for row in rows)
    cells = [[*rows[0].settings, "verdict", "estimate", *["measured"] * timed, "bound by, or why not"]]
    for row in rows:
        estimate = "" if row.estimated_us is None else microseconds(row.estimated_us)
        measured = f"{row.measured_us:,.1f} µs" if row.measured_us else ""
        last = row.reason.partition(". ")[0][:_MAX_REASON] or (row.cost.bound if row.cost and estimate else "")
        cells.append([*row.settings.values(), _verdict(row), estimate, *[measured] * timed, last])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    yield from ("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)
    if why := next((row.cost.no_estimate for row in rows if row.cost and row.cost.no_estimate), ""):
        yield f"No time is estimated, as {why}. Variants that move fewer bytes come first."
    elif not rows[0].reason:
        yield f"Estimates are for one a2a3 card ({ERROR})."
        yield "Differences below 10% mean little."


def run(args: argparse.Namespace) -> int:
    with refusing(ValueError):
        combinations = _combinations(args.set)
        if args.json and (args.json.is_dir() or not os.access(args.json.absolute().parent, os.W_OK)):
            raise ValueError(f"--json cannot write the file {args.json}")
        with tempfile.TemporaryDirectory(prefix="pto-harness-") as scratch, ExitStack() as servers:
            rows = Sweep(args, Path(scratch), servers).run(combinations)
    print(printable("\n".join(_table(rows))))
    if args.json:
        replace_text(args.json, json.dumps({"version": 1, "variants": [row.plain() for row in rows]}, indent=1) + "\n")
    return int(bool(rows[0].reason))
