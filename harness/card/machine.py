"""The state of one run, and what lowered code calls to allocate tensors and to submit tasks."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from harness.card import edges
from harness.card.caches import Caches, StorePaths, line_of
from harness.card.cluster import CORES, BlockCores
from harness.card.graph import Agent, Graph, Loops, Task, count_edges
from harness.card.memory import Access, AddOrder, Buffer, Detector, History, View, Where, zeros
from harness.card.races import NoRaces, Races
from harness.card.rings import Rings, Slot, heap_bytes
from harness.card.scheduler import Deadlock, FreeCores, Job, Kernel, Parts, Process, Scheduler
from harness.card.threads import Threads
from harness.card.values import Extents, TileValue
from harness.core.dtypes import DataType
from harness.core.finding import Fault, Finding
from harness.core.versions import Version
from harness.ir.arch import ARCHITECTURES
from harness.ir.nodes import Allocate, Apply, Expr, Launch, Loc
from harness.ir.placement import LANES


class EventDispatcher:
    """Passes each event of a run to the listeners' methods for it. `sim.listeners.Listener` says what events mean."""

    def __init__(self, methods: Mapping[str, Sequence[Callable[..., None]]]) -> None:
        self.methods = methods
        self.wanted = frozenset(event for event, each in methods.items() if each)

    def tell(self, event: str, *details: Any) -> None:
        for method in self.methods[event]:
            method(*details)

    def through_waits(self, stmt: Apply, steps: Generator[Any, None, Any]) -> Generator[Any, None, Any]:
        """Runs an op that waits, and reports each of its waits."""
        while True:
            try:
                wait = next(steps)
            except StopIteration as stop:
                return stop.value
            self.tell("waiting", stmt, wait[0])
            yield wait


MAX_TASKS = 4_000_000
MAX_BLOCKS = 32_767
MAX_TENSOR_BYTES = 16 << 30


@dataclass(frozen=True, slots=True)
class Submission:
    """What is known of a `Launch` before the run."""

    launch: Launch
    depth: int
    manual: bool
    cores: str  # "cube", "vector" or "mixed".
    held: tuple[tuple[Expr[Any], ...], ...]  # The four lists of tensors that `Machine.submit` takes.


class Machine:
    """The state of a run on one card. `ranks.cards.Cards` extends it to several."""

    defer = None  # Stores take effect at once, unlike those of a batch.

    def __init__(self, rings: Rings, timeout: float, events: EventDispatcher, arch: str, graph: Graph) -> None:
        self.rings, self.graph, self.events = rings, graph, events
        self.all_rings = [rings]  # With several cards, each dispatch has its own.
        self.on_access = events.methods["accessed"]
        self.rounded_sums: Mapping[Loc, DataType] = {}
        self.batches = True  # Whether iterations may run in batches: see `sim.batching`.
        self.unbatchable: set[object] = set()  # The loops and kernels of which a batch has failed in this run.
        self.threads = Threads(1)
        self.detector = Races(graph)
        self.races: Detector = self.detector  # The detector, behind any that the running launch adds.
        self.clusters = ARCHITECTURES[arch].clusters
        self.scheduler, self.free = Scheduler(), FreeCores(self.clusters, 2 * self.clusters)
        self.timeout, self.deadline = timeout, time.monotonic() + timeout
        self.found: dict[tuple[Loc, str], Finding] = {}
        self.tasks = 0
        self.agent = Agent(self.graph.task(set()))
        self.loops: Loops = None  # The loops that the running kernel is in.
        self.blocks, self.lane = 1, 0
        self.core: Process | None = None
        self.shared: dict[Any, Any] = {}  # Of the running launch: pipes, events and barriers.
        self.stuck: list[Finding] = []  # Waits inside its mixed kernels that nothing has ended.
        self.slot: Slot = [0], 0  # Where the heap bytes of the newest task are counted.
        self._host: Task | None = None  # The orchestrator's last wait, which every later task follows.
        self._histories: list[History] = []  # Of the tensors that it has allocated.

    def report(self, finding: Finding) -> None:
        """Note a fault that does not stop the run, once for each line and rule."""
        self.found.setdefault((Loc(finding.file or "", finding.line or 0), finding.code), finding)

    def finish(self) -> None:
        """The entry has returned. On one card every task has run by then."""

    def findings(self, entry: Loc, stopped: bool) -> list[Finding]:
        rings = [] if stopped else self.rings.findings(self.graph.records, entry)
        return [*self.found.values(), *self.detector.found.values(), *rings]

    def release(self, results: Iterable[Buffer]) -> None:
        """After the run. Only the stores to `results` are kept, so all else is freed at once, and not as garbage."""
        self.graph.release()
        kept = {each.history for each in results}
        for history in filter(None, [*self._histories, *kept]):
            history.forget(stores=history not in kept)
        self._histories = []

    def still_unordered(self, pairs: Collection[AddOrder]) -> list[AddOrder]:
        """After the run. With several cards, signals may have put some of these adds in order."""
        return list(pairs)

    def explain(self, deadlock: Deadlock) -> list[Finding]:
        """The findings for a deadlock in which cores wait for other ranks."""
        return []

    def expire(self) -> None:
        raise Fault("timeout.run", f"the case was still running here after {self.timeout:g} s (see --case-timeout)")

    def expect_tasks(self, count: int) -> None:
        """Refuse at once to go on, if this many more tasks are too many."""
        if self.tasks + count > MAX_TASKS:
            problem = f"the case submits more than {MAX_TASKS} tasks, which is the simulator's limit"
            raise Fault("unsupported.too-many-tasks", problem, values={"tasks": self.tasks + count, "limit": MAX_TASKS})

    def admit(self, loc: Loc, depth: int, fan_in: int = 0) -> Slot:
        if self.tasks == MAX_TASKS:
            self.expect_tasks(1)
        self.tasks += 1
        return self.rings.admit(loc, depth, fan_in)

    def allocate(
        self, slot: Slot, owner: Task | None, node: Allocate, dtype: np.dtype[Any], origin: int, shape: Extents
    ) -> View:
        size = math.prod(shape) * dtype.itemsize
        if min(shape) < 0:
            raise Fault("out-of-bounds.negative-shape", f"a tensor cannot have the shape {list(shape)}")
        if size > MAX_TENSOR_BYTES:
            limit = f"the simulator's limit is {MAX_TENSOR_BYTES >> 30} GiB a tensor"
            raise Fault(
                "unsupported.tensor-too-large", f"a tensor of shape {list(shape)} takes {size} bytes, and {limit}"
            )
        slot[0][slot[1]] += heap_bytes(size)
        buffer = Buffer(node.result.name or "a kernel's result", zeros(shape, dtype), origin)
        buffer.owner, buffer.manual_dep = owner, node.manual_dep
        if buffer.history and type(self.detector) is not NoRaces:
            self._histories.append(buffer.history)
        if node.fill is not None:
            if self.rings.whole_graph:
                raise Fault(
                    "unsupported.fill-on-host-graph",
                    "host_build_graph cannot fill what it allocates",
                    cure="Clear it in a kernel.",
                )
            buffer.data.fill(node.fill)
            buffer.undef = None
        return View(buffer, buffer.data)

    def submit(
        self,
        submission: Submission,
        deps: Iterable[Any],
        waited: tuple[View, ...],
        inouts: tuple[View, ...],
        outputs: tuple[View, ...],
        unwaited: tuple[View, ...],
    ) -> Task:
        """Make a task, with the edges that the runtime gives it, and make it the one that is running.

        `waited` are its inputs and `inouts`, and `unwaited` its other tensors. In a manual scope it is given none.
        """
        after: set[Any] = set()
        for dep in deps:
            after.update(dep) if type(dep) is tuple else after.add(dep)
        edges.look_up(self.graph, waited, unwaited, after)
        task = self.enqueue(submission, after)
        self.graph.records += edges.record(task, waited, inouts, outputs)
        return task

    def enqueue(self, submission: Submission, after: set[Task]) -> Task:
        """Make a task that follows these, and make it the one that is running."""
        graph = self.graph
        fan_in = count_edges(after) if graph.has_joins else len(after)
        if self._host:
            after.add(self._host)
        task = graph.task(after, submission.launch, submission.manual)
        self.slot = self.admit(submission.launch.loc, submission.depth, fan_in)
        if self.rings.whole_graph:
            self.rings.ready[task.level, submission.cores] += 1
        self.agent = Agent(task)
        return task

    def job(self, launch: Launch, blocks: int, parts: Parts) -> Job:
        """The job that runs the blocks of the task that was submitted last."""
        skips = blocks <= 0 and Version(launch.version).does("empty launches")
        blocks = 0 if skips else blocks
        if not 0 <= blocks <= MAX_BLOCKS:
            problem = f"a launch has from 1 to {MAX_BLOCKS} blocks, not {blocks}"
            cure = Version(launch.version).note("empty launches") if blocks < 0 else ""
            raise Fault("out-of-bounds.block-count", problem, cure=cure)
        if blocks == 0 and not skips:
            problem = f"{launch.name!r} is launched with zero blocks, which the real runtime refuses"
            cure = f"Put the launch under an `if`. {Version(launch.version).note('empty launches')}"
            self.report(launch.loc.finding("out-of-bounds.no-blocks", problem, cure=cure, recoverable=True))
        job = Job(self, self.agent.task, launch, blocks, parts)
        if type(self.detector) is NoRaces:
            return job
        job.races = self.detector
        for kernel, arguments in parts:
            buffers = [each.buffer for each in arguments if isinstance(each, View)]
            if kernel.mixed_stores and len(set(buffers)) < len(buffers):
                job.races = StorePaths(job.races, kernel.mixed_stores, self.detector.found)
        if any(kernel.has_barrier for kernel, _ in parts):
            job.races = Caches(job.races, self.graph, self.detector.found)
        return job

    def run_blocks(self, launch: Launch, blocks: int, *parts: tuple[Kernel, tuple[Any, ...]]) -> None:
        """Run the task that was submitted last to its end. On one card it cannot wait for a later task."""
        job = self.job(launch, blocks, parts)
        self.scheduler.add(Process(self, job.steps(), self.agent, launch.loc, job))
        self.scheduler.run()
        self.blocks, self.lane, self.core, self.shared = 1, 0, None, {}

    def resume(self, process: Process) -> None:
        """Run a process until it waits or ends."""
        job, races = process.job, self.races
        self.core, self.agent, self.lane, self.loops = process, process.agent, process.lane, process.loops
        if job:
            self.blocks, self.shared, self.races = job.blocks, job.shared, job.races
        process.wait = next(process.steps, None)
        process.agent, process.lane, self.races = self.agent, self.lane, races
        process.loops, self.loops = self.loops, None
        if self.stuck and process.wait is None and process.kernel is None:
            raise Deadlock([])

    def cluster(self) -> BlockCores:
        """The cores that the running kernel stands for."""
        cluster: BlockCores = self.agent.cluster or BlockCores(self.agent)
        self.agent = cluster.running
        return cluster

    def become(self, name: str) -> None:
        self.agent = self.cluster().become(name)

    def send(self, cores: Iterable[str] | None = None) -> list[Agent]:
        """What the running cores, or `cores`, have done so far. Whoever receives that follows it."""
        cluster = self.cluster()
        sent = cluster.send(cores or CORES[self.agent.core])
        self.agent = cluster.running
        return sent

    def receive(self, sent: Sequence[Agent], cores: Iterable[str] | None = None) -> None:
        cluster = self.cluster()
        cluster.receive(cores or CORES[self.agent.core], sent)
        self.agent = cluster.running

    def each_lane(self, halved: bool) -> Iterator[int]:
        """The lanes of a halved region both read at full width here, so races between them cannot be judged."""
        outside = self.agent.core
        for lane, name in enumerate(LANES):
            self.lane = lane
            if not halved:
                self.become(name)
            yield lane
        self.lane = 0
        if not (halved or self.cluster().halves_marked):
            self.become(outside)

    def invalidate_cache(self, cores: Iterable[str], view: View | None) -> None:
        """Drop the whole cache of each core, or only the line at which `view` starts."""
        if isinstance(self.races, Caches):
            self.races.invalidate(self._latest(cores), line_of(view) if view else None)

    def fence(self, cores: Iterable[str]) -> None:
        if isinstance(self.races, Caches):
            self.races.fence(self._latest(cores))

    def _latest(self, cores: Iterable[str]) -> list[tuple[str, Agent]]:
        latest = self.cluster().latest
        return [(core, latest[core]) for core in cores if core in latest]

    def write_through_cache(self, view: View, site: Where) -> None:
        """A scalar write also rewrites the rest of its cache line, with what the core last saw there."""
        for line in view.buffer.cache_line(view.start):
            history = line.buffer.history
            assert history
            last = history.logs["line"][-1] if history.logs["line"] else None
            if not (last and last.agent is self.agent and last.view.start == line.start):
                self.races.store(Access("line", line, self.agent, site, self.loops), history)

    def read_on_host(self, view: View, site: Where) -> TileValue:
        if view.buffer.history is not None:
            self._wait_on_host(view, set())
        return view.read(self, site)

    def write_on_host(self, view: View, site: Where) -> None:
        """A write also waits for the readers of what a task produced."""
        after: set[Task] = set()
        edges.look_up(self.graph, [view], (), after)
        history = view.buffer.history
        if after and history and history.logs["read"]:
            host = Agent(self._host or self.graph.task(set()))
            reads = self.detector.rivals(history, "read", host, view, waited=False)
            after.update(read.agent.task for read in reads)
        self._wait_on_host(view, after)

    def _wait_on_host(self, view: View, after: set[Task]) -> None:
        edges.look_up(self.graph, [view], (), after)
        if after and self.rings.whole_graph:
            raise Fault(
                "race.host-graph-access",
                f"host_build_graph runs the whole orchestrator before any task, so the orchestrator cannot touch "
                f"{view.buffer.name!r}, which a task produces",
                cure="Do this in a kernel, or use tensormap_and_ringbuffer.",
            )
        if after or not self._host:
            self._host = self.graph.task(after | {self._host} if self._host else after)
            self._host.level -= 1
        self.agent = Agent(self._host)


class UncheckedMachine(Machine):
    """One card, in a run that does not look for races. Tasks run as they are submitted, so they need no edges."""

    def __init__(self, rings: Rings, timeout: float, events: EventDispatcher, arch: str, graph: Graph) -> None:
        super().__init__(rings, timeout, events, arch, graph)
        self.races = self.detector = NoRaces(graph)
        self._only = Agent(graph.task(set()))  # One task stands for them all.

    def admit(self, loc: Loc, depth: int, fan_in: int = 0) -> Slot:
        return [0], 0  # The rings are not judged either.

    def submit(self, submission: Submission, *_: Any) -> Task:
        self.agent, self._only.task.launch = self._only, submission.launch
        return self._only.task
