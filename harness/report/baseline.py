"""Timing a case, and the baselines of times and costs that tell whether a case has become slower."""

from __future__ import annotations

import gc
import statistics
import timeit
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast

from harness.core.platforms import NATIVE_PLATFORM_IDS, is_card
from harness.costs.counts import ESTIMATE, WORK
from harness.report import store

if TYPE_CHECKING:
    import torch

    from harness.case_run import CaseRun
    from harness.devices.torch_device import LaunchTimes

CARD_WARMUP, CARD_ROUNDS = 5, 30
HOST_ROUNDS = 10  # At most.

# A slowdown is more than this many percent, and more than this many seconds. The host's clock also measures whatever
# else the machine was doing.
THRESHOLDS = {"device": (10.0, 1e-6), "host": (50.0, 2e-3), "simulator": (50.0, 2e-3)}
RUNS_TO_IMPROVE = 3


@dataclass(frozen=True)
class Timing:
    key: str
    hardware: str
    clock: str  # One of THRESHOLDS.
    samples: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def measure(self) -> str:
        """Timings are comparable only if this is equal."""
        return f"{self.clock} time on {self.hardware}"


@dataclass
class _Medians:
    seconds: float
    recent: list[float]


@dataclass
class Baseline:
    """A case's first median stands until someone accepts a slower one, so that small slowdowns add up and show.

    It falls by itself, but only after several faster runs in a row: one lucky run must not raise alarms for ever.
    """

    entries: dict[str, dict[str, _Medians]] = field(default_factory=dict)  # By measure, then by key.

    @classmethod
    def load(cls, path: Path) -> Baseline:
        def build(data: dict[str, Any]) -> Baseline:
            return cls({on: {key: _Medians(**e) for key, e in cases.items()} for on, cases in data["entries"].items()})

        return store.load(path, "baseline", build) or cls()

    @classmethod
    def update(cls, path: Path, timings: Sequence[Timing], *, accept: bool) -> None:
        """Record `timings` in the file as it is now: another run may have added to it since this one began."""
        if timings:
            with store.updating(path):
                baseline = cls.load(path)
                for timing in timings:
                    baseline.record(timing, accept=accept)
                store.save(path, "baseline", asdict(baseline))

    def seconds(self, timing: Timing) -> float | None:
        entry = self.entries.get(timing.measure, {}).get(timing.key)
        return entry.seconds if entry else None

    def is_slowdown(self, timing: Timing, threshold: float | None) -> bool:
        """A run whose best round is still as fast as the baseline was disturbed, not slow."""
        before, (percent, noise) = self.seconds(timing), THRESHOLDS[timing.clock]
        if not before or min(timing.samples) <= before:
            return False
        return timing.median - before > max(noise, before * (percent if threshold is None else threshold) / 100)

    def record(self, timing: Timing, *, accept: bool) -> None:
        entry = self.entries.setdefault(timing.measure, {}).setdefault(timing.key, _Medians(timing.median, []))
        entry.recent = [*entry.recent, timing.median][-RUNS_TO_IMPROVE:]
        if accept:
            entry.seconds, entry.recent = timing.median, [timing.median]
        entry.seconds = min(entry.seconds, max(entry.recent))


def describe_change(before: float, now: float) -> str:
    return f"{_duration(before)} to {_duration(now)} ({now / before - 1:+.0%})"


def _duration(seconds: float) -> str:
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.2f} {unit}"
    return f"{seconds * 1e6:.2f} µs"


class _OnDevice(Protocol):
    """What a compiled program offers unless it is simulated."""

    def time_launches(self, tensors: Mapping[str, torch.Tensor], *, rounds: int, warmup: int) -> LaunchTimes: ...


def time_case(run: CaseRun, key: str, cpu: str, budget: float) -> Timing:
    """`cpu` names this host's processor. On it, rounds are cut to what fits in `budget` seconds."""
    config, compiled, inputs = run.config, run.compiled, run.inputs
    assert compiled is not None and inputs is not None
    on_device = cast(_OnDevice, compiled)

    def rounds(seconds_each: float) -> int:
        return max(1, min(HOST_ROUNDS, int(budget / max(seconds_each, 1e-9))))

    if is_card(config.platform, config.engine):
        launches = on_device.time_launches(inputs, rounds=CARD_ROUNDS, warmup=CARD_WARMUP)
        return Timing(key, launches.device.name, launches.clock, launches.seconds)
    if config.platform in NATIVE_PLATFORM_IDS:
        # The checked launch may have waited for the worker process to start, and so says nothing of the length.
        (warm_up,) = on_device.time_launches(inputs, rounds=1, warmup=0).seconds
        return Timing(key, cpu, "host", on_device.time_launches(inputs, rounds=rounds(warm_up), warmup=0).seconds)
    # The checked execution was the warm-up.
    timer = timeit.Timer(lambda: compiled.execute(inputs, "rerun"), setup=gc.enable)
    first = timer.timeit(1)  # That execution may have run beside the golden, so its phase says nothing of the length.
    return Timing(key, cpu, "simulator", [first, *timer.repeat(rounds(first) - 1, number=1)])


@dataclass
class Counted:
    totals: dict[str, int]
    seed: int
    steering: int  # See `costs.counts.Cost`.

    def is_comparable(self, other: Counted, *, drawn: bool) -> bool:
        """With another seed, a test may rightly do more if its shapes are drawn or its lengths come from a tensor."""
        return self.seed == other.seed or (self.steering == other.steering and not drawn)


@dataclass
class CostBaseline:
    """A test's estimate and counts stand until they fall, or until someone accepts a rise."""

    tests: dict[str, Counted] = field(default_factory=dict)  # By `Facts.key`.

    @classmethod
    def load(cls, path: Path) -> CostBaseline:
        def build(data: Mapping[str, Any]) -> CostBaseline:
            return cls({key: Counted(**fields) for key, fields in data["tests"].items()})

        return store.load(path, "cost baseline", build) or cls()

    @classmethod
    def update(cls, path: Path, changed: Mapping[str, Counted]) -> None:
        """Put `changed` in the file as it is now: another run may have added to it since this one began."""
        if changed:
            with store.updating(path):
                store.save(path, "cost baseline", asdict(cls(cls.load(path).tests | dict(changed))))

    def record(self, key: str, now: Counted, margin: float) -> list[str]:
        """What rose by more than `margin` percent, in words. The test must have an entry that `now` is comparable with.

        The estimate decides if both have one. Otherwise the counts of work do, and never the size of a buffer.
        """
        before = self.tests[key].totals
        judged = [ESTIMATE] if ESTIMATE in before.keys() & now.totals.keys() else WORK
        pairs = {name: (before.get(name, 0), now.totals[name]) for name in judged}
        rises = [_rise(name, old, new) for name, (old, new) in pairs.items() if new > old * (1 + margin / 100)]
        if not rises:  # The lower figure stays, so that small rises add up until they show.
            self.tests[key] = replace(now, totals=now.totals | {name: min(pair) for name, pair in pairs.items()})
        return rises


def _rise(name: str, old: int, new: int) -> str:
    if name == ESTIMATE:
        return f"estimated time from {old / 1000:,.1f} to {new / 1000:,.1f} µs ({new / max(old, 1) - 1:+.0%})"
    return f"{name} from {old:,} to {new:,}"
