"""Names the lines that are likeliest to have made an element wrong, each with its value and the reference's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import numpy as np

from harness.card.memory import View
from harness.card.values import Data
from harness.core.finding import Finding, Related
from harness.debug import display
from harness.debug.backward_slice import BackwardSlice, Element, Index, most_informative
from harness.debug.dependence import OperandPart
from harness.debug.history import missed_inputs
from harness.debug.kernel_values import Value, look_up, wide_values
from harness.debug.lineup import Counterpart, Lineup, Match
from harness.debug.ranking import InputsUsed, Ranking, Suspect
from harness.debug.steps import Ref
from harness.sim.listeners import Listener

MAX_SUSPECTS = 3
SUSPECT = "mismatch.suspect"
_ORDINALS = ("first", "second", "third")
_SAME = 1e-9  # Of an element's size. Two wide runs that are this close compute the same.
_UNREACHED_SOUGHT = 8


@dataclass
class WideOutputs:
    """One output of the kernel and of its reference, with no rounding on either side."""

    name: str
    got: Data
    wanted: Data

    @cached_property
    def errors(self) -> Data:
        """Each element's error, as a share of its size. 0 where the two agree, and where the reference has NaN."""
        sizes = np.abs(np.nan_to_num(self.wanted, posinf=0, neginf=0))
        typical = float(np.median(sizes[sizes > 0])) if sizes.any() else 1.0
        with np.errstate(all="ignore"):
            errors = np.nan_to_num(np.abs(self.got - self.wanted) / (sizes + typical), nan=1, posinf=1)
        return np.where((self.got == self.wanted) | np.isnan(self.wanted) | (errors <= _SAME), 0, errors)

    def difference(self, index: Index, reference: str, *, wide: bool = True) -> str:
        got, wanted = _apart(self.got[index], self.wanted[index])
        how = "with no rounding, " * wide
        return f"output {self.name!r}: {how}{self.name}{list(index)} is {got} where {reference} has {wanted}"

    def is_partly_right(self, index: Index) -> bool:
        counted = (self.wanted != 0) & ~np.isnan(self.wanted)
        return bool(counted.any() and (self.errors[counted] < 1e-4 * self.errors[index]).mean() > 0.03)


@dataclass
class Inquiry:
    """Into one wrong element. `reference` names the other side in words, such as "the golden"."""

    backward: BackwardSlice
    outputs: WideOutputs
    index: Index
    lineup: Lineup
    reference: str
    gradients: Mapping[str, Data]  # By parameter: how strongly the golden's element depends on each of its elements.
    run_wide: Callable[[Listener], object]

    @cached_property
    def _values(self) -> list[Value]:
        values = wide_values(self.backward, self.run_wide)
        look_up(values, self.lineup, float(self.outputs.errors[self.index]))
        return values

    @cached_property
    def _reads(self) -> InputsUsed:
        used, missed = self.backward.places_read(), missed_inputs(self.backward, self.gradients)
        needless = {
            name
            for name, gradient in self.gradients.items()
            if (places := used.get(name)) is not None
            if not gradient.flat[places].all() or (name in missed and places.size >= np.count_nonzero(gradient))
        }
        return InputsUsed(missed, needless, used.keys(), bool(self.gradients))

    @cached_property
    def _ranking(self) -> Ranking:
        return Ranking(self.backward, self._values, self.lineup, self._reads, self.outputs.is_partly_right(self.index))

    def has_found_a_value(self) -> bool:
        return any(value.match is Match.FOUND and not value.picks for value in self._values)

    def suspects(self) -> list[Suspect]:
        """All of them, the likeliest first. Raises `CutShort`."""
        return self._ranking.suspects()

    def findings(self) -> list[Finding]:
        """Raises `CutShort`."""
        found = []
        for rank, suspect in enumerate(self.suspects()[:MAX_SUSPECTS]):
            head = f"{self.outputs.difference(self.index, self.reference)}. The first suspect is this line"
            title = f"the {_ORDINALS[rank]} suspect is this line" if rank else head
            finding = suspect.loc.finding(SUSPECT, title, values={"output": self.outputs.name, "rank": rank + 1})
            found.append(self.with_evidence(finding, suspect))
        return found

    def with_evidence(self, finding: Finding, suspect: Suspect) -> Finding:
        """Adds the kernel's value, and the reference's value and line beside it."""
        value = suspect.value
        index = self._element(value)
        number, other = float(value.data[index]), self._counterpart(value)
        own, theirs = _apart(number, other.value if other else 0)
        lines = [f"kernel: {self._described(value, own)}"]
        if suspect.loc != value.stmt.loc:
            lines[0] += f", at {display.place(value.stmt.loc)}"
        elif value.is_missing:
            constant = f", nor the constant {display.number(value.odd_constant)}" if value.odd_constant else ""
            lines[0] += f". {self.reference.capitalize()} does not have that value{constant}"
        if value.misused and suspect.loc == value.stmt.loc:
            operand = next((f"'{x.name}'" for x in value.misused.stmt.results if x.name), "that operand")
            lines[0] += f". It does nothing like `{value.stmt.op.name}` to {operand}"
        if suspect.unused:
            lines.append(f"kernel: {suspect.unused!r} is computed before this line, and never used")
        if suspect.steers and self._reads.missed:
            missed = [display.region(name, self.gradients[name].shape, x) for name, x in self._reads.missed.items()]
            lines.append(f"golden: its value depends on {display.listed(missed)}, which the kernel did not use")
        related: tuple[Related, ...] = ()
        if other and (file := other.computed.place[0]) and (line := other.computed.place[1]):
            side = self.reference.removeprefix("the ")
            inside = f" inside `{other.computed.inside}`" * bool(other.computed.inside)
            lines.append(
                f"{side}: {other.when}`{other.computed.op}`{inside} gives {theirs}, at {Path(file).name}:{line}"
            )
            related = (Related(f"{self.reference} computes {theirs} here", file, line),) * (side == "golden")
        numbers = {"got": number, "expected": other.value if other else np.nan}
        values = {**finding.values, **{key: each for key, each in numbers.items() if np.isfinite(each)}}
        return replace(finding, problem="\n    ".join([finding.problem, *lines]), related=related, values=values)

    def _described(self, value: Value, number: str) -> str:
        step, which = value.visit.step, value.visit.which
        if isinstance(view := step.values[which], View):
            return f"it takes {display.window(view)}"
        if not value.is_index and not value.computes and (regions := self._regions_read(value)):
            return f"it reads {regions}"
        number = str(step.values[which]) if value.is_index else number
        if which < len(step.stmt.results) and (name := step.stmt.results[which].name):
            return f"{name}{list(index) if (index := self._element(value)) else ''} is {number}"
        return f"it stores {number}" if step.writes else f"`{step.stmt.op.symbol or step.stmt.op.name}` gives {number}"

    def _regions_read(self, value: Value) -> str:
        reads = self.backward.dependence.read(value.visit.step, value.visit.which, value.visit.mask)
        return display.listed([display.memory(each.buffer, each.addresses) for each in reads if each.addresses.size])

    def _element(self, value: Value) -> Index:
        return most_informative(value.data, value.visit.mask)

    def _operands(self, value: Value, index: Index) -> Iterator[float]:
        """For each operand of one element, one of the numbers that it took from that operand."""
        sources = {Ref(each.visit.step.number, each.visit.which): each for each in value.operands}
        for part in self.backward.parts_of(Element(value.visit.step, value.visit.which, index)):
            if isinstance(part, OperandPart) and part.source in sources and not sources[part.source].is_index:
                data = sources[part.source].data
                yield float(data[most_informative(data, part.mask)])

    def _counterpart(self, value: Value) -> Counterpart | None:
        """What the reference computes from the value, from its operands or from earlier ones, or else its output."""
        own = float(value.data[self._element(value)])
        if value.computes and value.match is Match.FOUND and (after := next(self.lineup.unreached([own], own), None)):
            return after._replace(when="it goes on from that value, and ")
        for start in (value, self._ranking.first):
            number = float(start.data[index := self._element(start)])
            chain = self.lineup.unreached(self._operands(start, index), number) if start.computes else iter(())
            if found := list(islice(chain, _UNREACHED_SOUGHT)):
                target = own if value.computes else number
                near = [each for each in found if abs(abs(each.value) - abs(target)) < abs(target) / 4]
                if near and start is not value:
                    return min(near, key=lambda each: abs(each.value - target))
                if start is value or not value.computes:
                    return (near or found)[0]
        return self.lineup.last_with(float(self.outputs.wanted[self.index]))


def _apart(first: float, second: float) -> tuple[str, str]:
    """Two numbers, with enough digits to tell them apart."""
    digits = next((count for count in range(5, 15) if f"{first:.{count}g}" != f"{second:.{count}g}"), 5) + 1
    return f"{first:.{digits}g}", f"{second:.{digits}g}"
