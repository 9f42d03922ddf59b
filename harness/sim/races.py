"""Races: two accesses to the same bytes, at least one a write, that nothing puts in order.

Tasks run here in the order of their submission, but that order is never trusted: only the graph's edges count, and
between the blocks of one launch only barriers. The cores of one block are taken to be in order once the
later one has waited for anything at all, so a wait for the wrong thing is not seen.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from harness.core.finding import Finding, Severity
from harness.ops.values import Data
from harness.sim.graph import Agent, Graph
from harness.sim.memory import View
from harness.sim.regions import Region, covers, region_of

if TYPE_CHECKING:
    from harness.ops.builder import Site

CACHE_LINE = 64

_READ, _WRITE, _ADD, _LINE = "reads", "writes", "adds atomically to", "writes back the cache line at"


def describe(agent: Agent) -> str:
    launch = agent.task.launch
    if launch is None:
        return "the orchestrator"
    block = f"block {agent.block} of " if launch.blocks is not None else ""
    core = f"{agent.core} of " if agent.core else ""
    return f"{core}{block}task {launch.name!r} (launched at line {launch.loc.line})"


def _one_block(first: Agent, second: Agent) -> bool:
    return first.task is second.task and first.block == second.block


def _changes_nothing(view: View, data: Data | None) -> bool:
    return data is not None and data.astype(view.data.dtype).tobytes() == view.data.tobytes()


def _cure(first: Agent, did: str, second: Agent, does: str) -> str:
    if _LINE in (did, does):
        return (
            f"A scalar write goes through the core's cache, which writes back all {CACHE_LINE} bytes of a line. "
            "Give each writer a line of its own, or write with a store"
        )
    if _one_block(first, second):
        return "The cores of a cluster run side by side: give each its own region, or order them by a pipe or an event"
    if first.task is second.task:
        return "The blocks of a launch are unordered: give each its own region, or add atomically, or use two launches"
    if second.task.launch is None or first.task.launch is None:
        return "The orchestrator waits only for tasks that the runtime has on record: move the access into a kernel"
    if first.task.manual or second.task.manual:
        return "A manual scope derives no edges: name the first task and list it in the `deps` of the second"
    if did == _READ:
        return (
            "Neither runtime orders a write after a read: use a fresh buffer, "
            "or list the reader in the writer's `deps`, or declare the reader's parameter pl.InOut"
        )
    if does == _READ:
        return "No edge was derived (pl.no_dep, manual_dep or a pl.Out that is read?): list the writer in `deps`"
    return "Two pl.Out writers are unordered: declare the second pl.InOut, or list the first in its `deps`"


class Races:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._writes = 0
        self.found: dict[tuple[object, ...], Finding] = {}

    def ordered(self, first: Agent, second: Agent) -> bool:
        if first.task is second.task:
            if first.block != second.block:
                return first.epoch < second.epoch
            return first.core == second.core or not (first.core and second.core) or first.turn < second.turn
        return first.task in second.task.after or self._graph.precedes(first.task, second.task)

    def read(self, view: View, agent: Agent, site: Site) -> None:
        region = view.region or region_of(view)
        writer = region.writer
        if region.touching or region.adders or (writer and writer[0].task not in agent.task.after):
            self._check(view, region, agent, site, _READ)
        region.readers = self._joined(region.readers, agent, site) if region.readers else {agent: site}

    def write(self, view: View, agent: Agent, site: Site, data: Data) -> None:
        region = view.region or region_of(view)
        writer, readers = region.writer, region.readers
        if (
            region.touching
            or region.adders
            or (writer and writer[0].task not in agent.task.after)
            or (readers and (len(readers) > 1 or agent not in readers))
        ):
            self._check(view, region, agent, site, _WRITE, data)
            for other in region.touching:
                if (other.writer or other.readers or other.adders) and covers(region, other):
                    other.writer = other.readers = other.adders = None
        self._writes += 1
        region.writer, region.readers, region.adders = (agent, site, self._writes), None, None

    def add(self, view: View, agent: Agent, site: Site) -> None:
        region = view.region or region_of(view)
        self._check(view, region, agent, site, _ADD)
        region.adders = self._joined(region.adders, agent, site) if region.adders else {agent: site}

    def write_back(self, view: View, agent: Agent, site: Site) -> None:
        """A scalar write also rewrites the rest of its cache line, with what the core last saw there."""
        memory, start = view.buffer.data.reshape(-1).view(np.uint8), view.start - view.start % CACHE_LINE
        line = View(view.buffer, memory[start : start + CACHE_LINE], start)
        region = region_of(line)
        if not (region.line and region.line[0] is agent):
            self._check(line, region, agent, site, _LINE)
        region.line = agent, site

    def _joined(self, accesses: dict[Agent, Site], agent: Agent, site: Site) -> dict[Agent, Site]:
        """Add an access. The latest one is dropped if this follows it, as whatever follows this follows that too."""
        latest = next(reversed(accesses))
        if latest.task is not agent.task and (latest.task.chain == agent.task.chain or latest.task in agent.task.after):
            del accesses[latest]
        accesses[agent] = site
        return accesses

    def _check(self, view: View, region: Region, agent: Agent, site: Site, does: str, data: Data | None = None) -> None:
        ordered = self.ordered
        for other in (region, *region.touching):
            if other.writer and not ordered(other.writer[0], agent):
                same = _changes_nothing(view, data)
                if not (same and _one_block(other.writer[0], agent)):  # Both lanes may do the same work.
                    self._report(view, other.writer[:2], _WRITE, agent, site, does, "warning" if same else "error")
            if other.line and does != _READ and not (ordered(other.line[0], agent) or _one_block(other.line[0], agent)):
                self._report(view, other.line, _LINE, agent, site, does)
            for accesses, did in ((other.readers, _READ), (other.adders, _ADD)):
                if accesses and did != does and (did, does) != (_READ, _LINE):
                    earlier = next((each for each in reversed(accesses.items()) if not ordered(each[0], agent)), None)
                    if earlier and not (_one_block(earlier[0], agent) and _changes_nothing(view, data)):
                        self._report(view, earlier, did, agent, site, does)

    def _report(
        self,
        view: View,
        earlier: tuple[Agent, Site],
        did: str,
        agent: Agent,
        site: Site,
        does: str,
        severity: Severity = "error",
    ) -> None:
        first, place = earlier
        key = place.loc, site.loc, view.buffer.name
        if key in self.found and (severity == "warning" or self.found[key].severity == "error"):
            return
        regions = view.buffer.regions
        where = regions.describe(view.region) if regions and view.region else "all"
        benign = " Both write the same values in this run." if severity == "warning" else ""
        message = (
            f"{describe(agent)} {does} {where} of {view.buffer.name!r} at line {site.loc.line}, and "
            f"{describe(first)} {did} some of the same bytes at {place.loc}, in no fixed order.{benign} "
            f"{_cure(first, did, agent, does)}."
        )
        self.found[key] = site.loc.finding("race", message, severity)
