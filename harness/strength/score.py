"""What became of each mutant, over all the cases and workers that tried it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from harness.ir.nodes import Point
from harness.strength.coverage import Coverage, Rename, Row, Share

Findings = tuple[list[Row], list[Row]]  # Mutants with their fates, and the statements that mutants were sought in.


class Mutant(NamedTuple):
    """One change at one place of the source. Nothing in it depends on the shapes that the source is compiled for."""

    file: str
    line: int
    column: int
    end: int
    code: str
    change: str
    nth: int  # Among those that are otherwise the same, as the two `<` of `a < b < c` are.


class Fate(IntEnum):
    """Of several trials the highest counts, so the order of cases and their split among workers do not matter."""

    UNTRIED = 0
    INVALID = 1
    CRASHED = 2  # pto-harness itself failed on it.
    UNREACHED = 3
    SURVIVED = 4
    KILLED = 5


class Score:
    def __init__(self) -> None:
        self._fates: dict[Mutant, tuple[Fate, str]] = {}  # With the kind of finding, or why it did not compile.
        self._searched: set[Point] = set()

    def fate(self, mutant: Mutant) -> Fate:
        return self._fates.get(mutant, (Fate.UNTRIED, ""))[0]

    def add(self, found: Findings) -> None:
        for *fields, fate, reason in found[0]:
            if fate > self.fate(mutant := Mutant(*fields)):
                self._fates[mutant] = Fate(fate), reason
        self._searched.update(Point(*row) for row in found[1])

    def drain(self) -> Findings:
        fates = [(*mutant, int(fate), reason) for mutant, (fate, reason) in self._fates.items()]
        searched = [tuple(point) for point in self._searched]
        self._fates, self._searched = {}, set()
        return fates, searched

    def _with(self, *fates: Fate) -> list[Mutant]:
        return sorted(mutant for mutant, (fate, _) in self._fates.items() if fate in fates)

    def share(self) -> Share:
        return Share(len(self._with(Fate.KILLED)), len(self._with(Fate.KILLED, Fate.SURVIVED, Fate.UNREACHED)))

    def _list(self, title: str, mutants: list[Mutant], show: Rename) -> Iterator[str]:
        if mutants:
            yield title
        for mutant in mutants:
            reason = self._fates[mutant][1].partition("\n")[0]
            change = mutant.change + f" #{mutant.nth + 1}" * bool(mutant.nth) + f" ({reason})" * bool(reason)
            yield f"  {show(mutant.file)}:{mutant.line}: {mutant.code}: {change}"

    def summary(self, coverage: Coverage, show: Rename, *, verbose: bool) -> Iterator[str]:
        killed, invalid, share = self._with(Fate.KILLED), self._with(Fate.INVALID, Fate.CRASHED), self.share()
        if verbose:
            yield from self._list("Mutants killed:", killed, show)
        yield from self._list("Mutants that did not compile:", invalid if verbose else self._with(Fate.CRASHED), show)
        yield from self._list("Mutants that survived:", self._with(Fate.SURVIVED, Fate.UNREACHED), show)
        if unsearched := coverage.lines.keys() - self._searched:
            yield "Lines without mutants, as no case that passed compiled them:"
            yield from (f"  {text}" for text in coverage.ranges(unsearched, show))
        yield f"mutants: {share.part} killed, {share.whole - share.part} survived"
        kinds = Counter(self._fates[mutant][1] for mutant in killed)
        by = ", ".join(f"{kind} {count}" for kind, count in sorted(kinds.items(), key=lambda row: (-row[1], row[0])))
        parts = [f"{share} killed" + f" ({by})" * bool(by)] if share.whole else []
        if invalid:
            parts.append(f"{len(invalid)} more did not compile")
        if parts:
            yield "; ".join(parts)
