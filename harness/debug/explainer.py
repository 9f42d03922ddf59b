"""Explains the wrong elements of one execution. It runs the program again, so it is asked only after a failure.

Every execution has an explainer, so the modules that do the work are imported only when they are needed.
"""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any

import numpy as np

from harness.card.memory import View
from harness.card.ranks.host import Copying
from harness.card.values import Data
from harness.core.finding import CaseError, Finding, Related
from harness.core.wide import WideKernel
from harness.debug.rerun import AccessLog, CutShort, Reruns
from harness.ir.flow import flow_of
from harness.ir.nodes import Expr, Function, Loc, Program, Rebinding
from harness.ir.walk import launches, walk
from harness.sim.run import Finished

if TYPE_CHECKING:
    from harness.debug.backward_slice import BackwardSlice, Index
    from harness.verdict import Reference

_CHANGED = 0.02  # The share of an output's size by which a wide run must differ, for an overflow to have mattered.
_LOGIC = ("mismatch.logic", "mismatch.logic-small")
_REBOUND = (
    "this gives the name {name!r} to another value. It stores nothing in the output {output!r}, and later stores to "
    "that name miss it too"
)
_STORE_INSTEAD = "To write the output, assign to a part of it, as in `{name}[:] = ...`, or use pl.store"


@dataclass
class LaunchExplainer:
    program: Program
    reruns: Reruns
    outputs: Mapping[str, View]  # Of the first run, by spec name.
    outputs_of: Callable[[Finished], Mapping[str, View]]
    parameters: Mapping[str, str]  # Their names, by spec name.
    wide: WideKernel
    golden: Callable[[], Reference] | None = None  # It may raise `CutShort`.
    _has_suspects: bool = False

    def was_stored(self, name: str, index: Index) -> bool:
        return self._last_store(name, index) is not None

    def trace(self, name: str, index: Index) -> list[Finding]:
        """For one wrong element of an output: the suspects, where a NaN or an overflow was born, and the history."""
        from harness.debug.causes import causes, changed_meanings
        from harness.debug.history import history

        label, store = f"{name}{list(index)}", self._last_store(name, index)
        if store is None:
            return at_rebindings(self.program, self.outputs[name].buffer.name, "mismatch.output-rebound")
        try:
            backward = self.backward_slice(name, index)
        except CutShort as why:
            store = replace(store, problem=f"{store.problem}. Its history is left out, as {why}")
            backward = None
        found = changed_meanings(self.program, backward)
        if backward is None:
            return [*found, store]
        found += causes(backward, label, cache(lambda: self._changes_when_wide(name, index)))
        gradients, lines = dict[str, Data](), list[str]()
        try:
            if reference := self.golden and self.golden():
                gradients = {} if backward.cut_short else self.gradients(reference, name, index)
                if not (self._has_suspects or self._is_rounding(reference, name, index)):
                    found[:0] = suspects = self._suspects(reference, backward, name, index, gradients)
                    self._has_suspects = bool(suspects)  # Only the first output whose logic differs gets them.
        except CutShort as why:
            lines.append(f"No line is named as a suspect, as {why}.")
        lines += history(backward, gradients)
        step = backward.element.step
        head = f"{label} was last written here, by {step.moment}."
        text = "\n".join([head, *(textwrap.indent(line, "    ") for line in lines)])
        return [*found, step.stmt.loc.finding("mismatch.last-store", text)]

    def with_suspect(self, warning: Finding) -> Finding:
        """Adds the likeliest line to a warning of a difference of logic. Any other finding is given back as it is."""
        if not (self.golden and warning.severity == "warning" and warning.code in _LOGIC and "index" in warning.values):
            return warning
        name, index = warning.values["output"], tuple(warning.values["index"])
        with suppress(CutShort):
            if backward := self.backward_slice(name, index):
                reference = self.golden()
                for first in self._suspects(reference, backward, name, index, self.gradients(reference, name, index)):
                    assert first.file and first.line
                    place = Related("the first suspect", first.file, first.line)
                    said = textwrap.indent(first.with_source(), "    ")
                    return replace(warning, problem=f"{warning.problem}\n{said}", related=(*warning.related, place))
        return warning

    def backward_slice(self, name: str, index: Index) -> BackwardSlice | None:
        """None if no op stored the element, as when the host wrote it in Python. Raises `CutShort`."""
        from harness.debug.backward_slice import Element, slice_back

        log = AccessLog({self.outputs[name].buffer.name})
        view = self.outputs_of(self.reruns.run(log))[name]
        goal = log.last_store(view.buffer, self._cell(view, index).start)
        if goal is None:
            return None
        if view.data[index].tobytes() != self.outputs[name].data[index].tobytes():
            raise CutShort("the inputs have been changed since, and a second run gives another value")
        trace = self.reruns.trace(log, goal.number)
        return slice_back(trace, Element(*goal.on(trace)), self.reruns.seconds_left)

    def gradients(self, reference: Reference, name: str, index: Index) -> dict[str, Data]:
        """How strongly the golden's element depends on each element of each parameter. Empty if that is not known."""
        flat, inputs = reference.truth.sensitivity(name, index), reference.golden.inputs
        return {self.parameters.get(key, key): x.view(inputs[key].shape).numpy() for key, x in flat.items()}

    def wide_output(self, name: str) -> Data:
        """Raises `CutShort`."""
        try:
            return self.wide.run().outputs[name].double().numpy()
        except CaseError:
            raise CutShort("the kernel does not run to its end in FP64") from None

    def _is_rounding(self, reference: Reference, name: str, index: Index) -> bool:
        """Whether the element is all but right with no rounding. The verdict then names the lines that round."""
        real, wanted = float(self.outputs[name].data[index]), float(reference.truth.of(name)[index])
        return bool(16 * abs(self.wide_output(name)[index] - wanted) < np.nan_to_num(abs(real - wanted), nan=np.inf))

    def _suspects(
        self, reference: Reference, backward: BackwardSlice, name: str, index: Index, gradients: Mapping[str, Data]
    ) -> list[Finding]:
        """Raises `CutShort`."""
        from harness.debug.golden_values import golden_lineup
        from harness.debug.suspects import Inquiry, WideOutputs

        wide = WideOutputs(name, self.wide_output(name), reference.truth.of(name).double().numpy())
        if not wide.errors[index]:
            return []
        if backward.cut_short or not self.reruns.can_afford_one():
            raise CutShort(backward.cut_short or "the time for explanations ran out")
        lineup = golden_lineup(reference)
        inquiry = Inquiry(backward, wide, index, lineup, "the golden", gradients, self.wide.run_with)
        if (why := reference.truth.lineage(name).hidden) and not (lineup.names or inquiry.has_found_a_value()):
            raise CutShort(f"the golden {why}")
        return inquiry.findings()

    def _cell(self, view: View, index: Index) -> View:
        return view.window(index, (1,) * len(index))

    def _last_store(self, name: str, index: Index) -> Finding | None:
        view = self.outputs[name]
        element = self._cell(view, index).data
        store = view.buffer.history and view.buffer.history.last_store(element)
        if store and isinstance(copy := store.site, Copying) and copy.inner and copy.inner.history:
            store = copy.inner.history.last_store(element) or store  # A dispatch only copied it back from its card.
        if not store:
            return None
        who = store.site.words if isinstance(store.site, Copying) else store.agent.describe()
        return store.site.loc.finding("mismatch.last-store", f"{name}{list(index)} was last written here, by {who}")

    def _changes_when_wide(self, name: str, index: Index) -> bool | None:
        if self.reruns.can_afford_one():
            with suppress(CutShort):
                wide, got = self.wide_output(name), float(self.outputs[name].data[index])
                size = max(abs(got), abs(wide[index]), float(np.median(np.abs(np.nan_to_num(wide)))))
                return bool(abs(wide[index] - got) > _CHANGED * size)
        return None


def _rebindings(function: Function) -> Iterator[tuple[str, Expr[Any], Loc]]:
    for stmt in walk(function.body):
        if isinstance(stmt, Rebinding):
            yield from ((stmt.name, root, stmt.loc) for root in flow_of(function).roots(stmt.tensor))


def at_rebindings(program: Program, output: str, code: str) -> list[Finding]:
    """The assignments that gave the name of the parameter `output` to another value, so that stores missed it."""
    entry = program.entry
    lost = list(_rebindings(entry))
    for launched_at, part in ((launch.loc, part) for launch in launches(entry.body) for part in launch.parts):
        given: dict[Any, Any] = dict(zip((param.var for param in part.kernel.params), part.args, strict=True))
        inside = [(name, given.get(tensor, tensor), loc) for name, tensor, loc in _rebindings(part.kernel)]
        # `y = kernel(x, y)` is sound, and only passes on what the kernel did to its own name for `y`.
        passed_on = {root for _, tensor, _ in inside for root in flow_of(entry).roots(tensor)}
        lost = [each for each in lost if each[2] != launched_at or each[1] not in passed_on] + inside
    params = {param.var for param in entry.params if param.var.name == output}
    places = {loc: name for name, tensor, loc in lost if params.intersection(flow_of(entry).roots(tensor))}
    return [
        loc.finding(code, _REBOUND.format(name=name, output=output), cure=_STORE_INSTEAD.format(name=name))
        for loc, name in places.items()
    ]
