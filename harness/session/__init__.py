"""What pytest and the `pto-harness` command share: the options, the observers of a run, and child processes.

Every pytest run on the machine imports this package, so an observer that needs torch or NumPy is imported only when
an option asks for it.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from typing import Any, TypeVar

from harness.report.facts import Facts
from harness.session.findings import AcceptedFindings, Annotations, wants_annotations
from harness.session.observer import Conclusion, Observer
from harness.session.options import Options

# Each observer with the options that ask for it, in the order of their conclusions.
ASKED_FOR_BY = {
    "against:Against": ("against",),
    "probes:Probes": ("probe", "probe-save"),
    "costs:Costs": ("kernel-cost", "cost-baseline", "fail-on-cost-rise", "kernel-trace"),
    "strength:Strength": ("kernel-cov", "kernel-cov-report", "kernel-cov-fail-under", "mutate", "mutate-fail-under"),
    "strength:HardInputs": ("hard-inputs",),
    "findings:FindingsFile": ("findings-json",),
    "changed:ChangedTests": ("changed",),
    "goldens:GoldenCache": ("cache-goldens",),
}

Kind = TypeVar("Kind", bound=Observer)
Observed = Mapping[str, Any]  # What the observers of one process took at one time, by the name of each.


def pool_in_use() -> Any:
    """The `devices.pool.Pool` of this process. None until something has used a device."""
    return getattr(sys.modules.get("harness.devices.pool"), "POOL", None)


class DevicesSetAside(Observer):
    """Names the devices that failed their probe."""

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self.reasons: dict[str, str] = {}

    def take(self, test: str) -> Any:
        return (pool := pool_in_use()) and {str(device): reason for device, (_, reason) in pool.set_aside.items()}

    def merge(self, test: Facts, parts: Sequence[Any]) -> None:
        for part in parts:
            self.reasons.update(part)

    def finish(self, *, interrupted: bool, verbose: bool) -> Conclusion:
        lines = [f"{device} failed its probe: {reason}" for device, reason in sorted(self.reasons.items())]
        return Conclusion("pto-harness: devices set aside", lines)


class Observers:
    """The observers that the options ask for, driven together."""

    def __init__(self, options: Options) -> None:
        """Raises ValueError if an option is wrong."""
        kinds = [resolve_name(f"{__name__}.{name}") for name, by in ASKED_FOR_BY.items() if options.given.keys() & by]
        kinds += [AcceptedFindings, DevicesSetAside]  # These need no option: a comment accepts a finding.
        if wants_annotations(options):
            kinds.append(Annotations)
        self._by_name: dict[str, Observer] = {kind.__name__: kind(options) for kind in kinds}

    def __iter__(self) -> Iterator[Observer]:
        return iter(self._by_name.values())

    def find(self, kind: type[Kind]) -> Kind | None:
        return next((each for each in self if isinstance(each, kind)), None)

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for each in self:
                stack.enter_context(each.watching())
            yield

    def take(self, test: str) -> Observed:
        return {name: part for name, each in self._by_name.items() if (part := each.take(test))}

    def prepare(self) -> None:
        for each in self:
            each.prepare()

    def merge(self, test: Facts, observed: Sequence[Observed]) -> None:
        for name, each in self._by_name.items():
            each.merge(test, [taken[name] for taken in observed if name in taken])

    def finish(self, *, interrupted: bool, verbose: bool) -> list[Conclusion]:
        return [each.finish(interrupted=interrupted, verbose=verbose) for each in self]
