"""What pytest and the `pto-harness` command share: the options, the observers of a run, and child processes.

Every pytest run on the machine imports this package, so an observer that needs torch or NumPy is imported only when
an option asks for it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from typing import Any, TypeVar

from harness.report.facts import Facts
from harness.session.findings import AcceptedFindings
from harness.session.github import Annotations, is_asked_for
from harness.session.observer import Conclusion, Observer
from harness.session.options import Options

# Each observer with the options that ask for it, in the order of their conclusions.
OBSERVERS = {
    "against:Against": ("against",),
    "probes:Probes": ("probe", "probe-save"),
    "costs:Costs": ("kernel-cost", "cost-baseline", "fail-on-cost-rise", "kernel-trace"),
    "strength:Strength": ("kernel-cov", "kernel-cov-report", "kernel-cov-fail-under", "mutate", "mutate-fail-under"),
    "findings:FindingsFile": ("findings-json",),
    "changed:ChangedTests": ("changed",),
    "goldens:GoldenCache": ("cache-goldens",),
}

Kind = TypeVar("Kind", bound=Observer)
Observed = Mapping[str, Any]  # What the observers of one process took at one time, by the name of each.


class Observers:
    """The observers that the options ask for, driven together."""

    def __init__(self, options: Options) -> None:
        """Raises ValueError if an option is wrong."""
        kinds = [resolve_name(f"{__name__}.{name}") for name, by in OBSERVERS.items() if options.given.keys() & by]
        kinds.append(AcceptedFindings)  # A comment accepts a finding, with no option.
        if is_asked_for(options):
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
