"""The listener that records the `Workload` of a run."""

from __future__ import annotations

import math
import zlib
from collections import defaultdict
from collections.abc import Container, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from harness.card.graph import Task
from harness.card.memory import Access, View
from harness.card.values import NUMPY, Partial
from harness.checks.tiles import Placed, is_tile, operands
from harness.core.dtypes import DataType
from harness.costs.workload import L2_LINE, Activity, Block, KernelLoop, Launched, Node, Side, Tally, Workload, WorkStep
from harness.ir import placement
from harness.ir.enums import ForKind, FunctionType, MemorySpace
from harness.ir.nodes import Apply, Body, Call, Const, For, Function, Lanes, Launch, Program, Var, While
from harness.ir.op import OperandRole, Trait, Unit
from harness.ir.signals import Barrier, Transfer
from harness.ir.walk import bodies, functions, launches
from harness.sim.listeners import Listener, RunView

VECTOR_WIDTH = 256  # Bytes that one repeat of a vector instruction works on.
_MAX_FOOTPRINT, _TASKS_WITH_FOOTPRINTS = 512, 20_000

# Where an access went: the buffer's identity, the start, the shape, the strides, the item's size, and whether it wrote.
Window = tuple[int, int, tuple[int, ...], tuple[int, ...], int, bool]


class _Statement(NamedTuple):
    """What is known of a statement before the run."""

    own: WorkStep | None  # Its arithmetic.
    scalar: WorkStep  # The scalar ops that lead up to it, such as those for its addresses.
    load: WorkStep
    store: WorkStep
    crossing: tuple[WorkStep, int] | None  # With the bytes that cross.
    halved_axis: int | None  # Each lane does half of it on a card, and all of it here.
    factors: tuple[int, int]  # Where a product's operands are among its inputs.
    steers: bool


def _valid(tile: Any) -> tuple[int, ...]:
    shape: tuple[int, ...] = tile.valid if isinstance(tile, Partial) else tile.shape
    return shape


@lru_cache(maxsize=4096)
def _transferred(elements: int, shape: tuple[int, ...], strides: tuple[int, ...], dtype: Any) -> tuple[int, int]:
    """The bytes of a transfer, and what they come to if each unbroken run of them takes whole L2 lines."""
    packed, run = 2 if dtype == NUMPY[DataType.FP4] else 1, dtype.itemsize  # We hold each FP4 in a byte of its own.
    for stride, extent in sorted(zip(strides, shape, strict=True)):
        if stride == run:
            run *= extent
    size = elements * dtype.itemsize // packed
    run = max(1, min(size, run // packed))
    return size, _up(size, run) * _up(run, L2_LINE) * L2_LINE


def _up(amount: int, unit: int) -> int:
    return -(-amount // unit)


def _trips(loop: For) -> int | None:
    start, stop, step = (bound.value if isinstance(bound, Const) else None for bound in loop.bounds)
    return len(range(start, stop, step)) if start is not None and stop is not None and step else None


class _StepFinder:
    """Works out the steps of the statements of one function. Those that only compute scalars or views have none."""

    def __init__(self, function: Function, arch: str) -> None:
        self.function, self.placed = function, Placed(function, arch)
        axis, explicit = placement.halving(function), function.kind is FunctionType.AIV
        self.halved, self.shared_by = axis if explicit else None, 2 if axis is not None and not explicit else 1
        self.crossed: set[Var] = set()

    def statements(self) -> Iterator[tuple[Apply, _Statement]]:
        return self._body(
            self.function.body, KernelLoop(self.function.loc.file, None, 1, 1), self.halved, self.shared_by
        )

    def _body(
        self, body: Body, loop: KernelLoop, halved: int | None, shared_by: int
    ) -> Iterator[tuple[Apply, _Statement]]:
        for stmt in body:
            inner, axis = loop, halved
            if isinstance(stmt, Apply):
                known = self._describe(stmt, loop, halved, shared_by)
                if known.own or known.crossing or known.steers or stmt.effects.machine:
                    yield stmt, known
            elif isinstance(stmt, Call):
                yield from _StepFinder(stmt.function, self.placed.arch.name)._body(
                    stmt.function.body, loop, axis, shared_by
                )
            elif isinstance(stmt, For) and stmt.kind is not ForKind.Unroll:
                inner = KernelLoop(stmt.loc.file, stmt.loc.line, stmt.stages, _trips(stmt), loop)
            elif isinstance(stmt, While):
                inner = KernelLoop(stmt.loc.file, stmt.loc.line, 1, None, loop)
            elif isinstance(stmt, Lanes) and stmt.halved:
                axis = placement.split_axis(stmt.mode)
            for each in bodies(stmt):
                yield from self._body(each, inner, axis, 1 if isinstance(stmt, Lanes) else shared_by)

    def _side_of(self, tile: Var) -> Side:
        return "vector" if self.placed.space(tile) is MemorySpace.Vec else "cube"

    def _side(self, stmt: Apply) -> Side:
        if self.function.kind is FunctionType.AIC or stmt.op.unit is Unit.CUBE:
            return "cube"
        tiles = [*filter(is_tile, stmt.results), *operands(stmt)]
        if not tiles:
            return "cube" if placement.cores_taken(self.function, self.placed.arch.name)[1] == 0 else "vector"
        stays = stmt.op.unit is not Unit.VECTOR or (stmt.op.has(Trait.CONVERTS) and self._is_folded(stmt))
        return self._side_of(tiles[0]) if stays else "vector"

    def _is_folded(self, cast: Apply) -> bool:
        """Whether the cube core narrows its accumulator on the way out, with no vector work."""
        return self._side_of(cast.results[0]) == "cube"

    def _describe(self, stmt: Apply, loop: KernelLoop, halved: int | None, shared_by: int) -> _Statement:
        unit, side, signal = stmt.op.unit, self._side(stmt), stmt.effects.signal

        def step(activity: Activity, side: Side = side, writes: bool = False) -> WorkStep:
            share = shared_by if side == "vector" else 1
            return WorkStep(stmt.loc.file, stmt.loc.line, activity, side, loop, writes, share, id(stmt))

        activities: dict[Unit, Activity] = {Unit.CUBE: "cube", Unit.VECTOR: "vector"}
        own = step("barrier") if isinstance(signal, Barrier) else step(activities[unit]) if unit in activities else None
        arriving = {self.placed.owner(tile) for tile in operands(stmt) if self._side_of(tile) != side} - self.crossed
        self.crossed |= arriving
        crossing = (step("crossing"), sum(tile.type.nbytes for tile in arriving)) if arriving else None
        if isinstance(signal, Transfer) and signal.pushes:
            pushed = sum(tile.type.nbytes for tile in operands(stmt)[:1])
            crossing = step("crossing", "vector" if signal.side == "aic" else "cube"), pushed
        single = stmt.op.has(Trait.ONE_ELEMENT)
        return _Statement(
            own,
            step("scalar"),
            step("element" if single else "load"),
            step("element" if single else "store", writes=True),
            crossing,
            None if halved is None else halved - 2,
            self._factors(stmt) if unit is Unit.CUBE else (0, 0),
            (single and not stmt.op.updates) or stmt.op.has(Trait.INDEXES_MEMORY),
        )

    def _factors(self, product: Apply) -> tuple[int, int]:
        """A factor's value is the operand itself, or the transposed view that stands for it. One may be both."""
        left, right = (
            [
                index
                for index, value in enumerate(product.inputs)
                if value is operand or (isinstance(value, Var) and self.placed.flow.alias(value) is operand)
            ]
            for operand in (product.operand(OperandRole.LEFT), product.operand(OperandRole.RIGHT))
        )
        return left[0], right[min(1, len(right) - 1)]


def _unseen_nodes(task: Task, seen: Container[Task]) -> list[Task]:
    """A task that was just submitted, after the nodes before it that are not in `seen`, earliest first.

    A listener hears only of real tasks. Other nodes stand for many edges, or for a wait of an orchestrator.
    """
    found, pending = {task}, [task]
    while pending:
        new = {earlier for earlier in pending.pop().after if earlier not in seen and earlier not in found}
        found |= new
        pending += new
    return sorted(found, key=lambda node: node.id)


class _OpenBlock:
    """The tallies of a block that may still be running, by the identity of the step, the phase and the lane."""

    def __init__(self) -> None:
        self.tallies: dict[tuple[int, int, int], list[Any]] = {}
        self.phases: dict[object, int] = defaultdict(int)  # The barriers that each of its cores has passed.

    def add(self, step: WorkStep, run: RunView, amount: int = 0, units: int = 0, left: int = 0, right: int = 0) -> None:
        key = id(step), self.phases[run.core] if self.phases else 0, run.lane if step.side == "vector" else 0
        if (tally := self.tallies.get(key)) is None:
            self.tallies[key] = [step, 1, amount, units, left, right]
            return
        tally[1] += 1
        tally[2] += amount
        tally[3] += units
        if left:
            tally[4] += left
            tally[5] += right

    def closed(self) -> Block:
        return tuple(
            Tally(step, phase, lane, calls, amount, units, (left, right))
            for (_, phase, lane), (step, calls, amount, units, left, right) in self.tallies.items()
        )


class WorkRecorder(Listener):
    """Makes a `Workload` of each run that it hears. A subclass takes that in `ended`."""

    def started(self, run: RunView, program: Program) -> None:
        self._run, self._workload = run, Workload(program.name, program.arch, program.on_host)
        self.entry = program.entry.loc
        everything = functions(program.entry)
        self.launches = [launch for function in everything for launch in launches(function.body)]
        self._kernels = {launch: index for index, launch in enumerate(self.launches)}
        self._workload.kernels = [_launched(launch, program.arch) for launch in self.launches]
        self._statements: dict[Apply, _Statement] = {}
        for function in reversed(everything):  # A helper's statements take the loop of its caller, which comes first.
            self._statements.update(_StepFinder(function, program.arch).statements())
        self._nodes: dict[Task, int] = {}
        self._open: dict[Task, dict[int, _OpenBlock]] = {}
        self._orchestrator = _OpenBlock()
        self._known_blocks: dict[object, Block] = {}
        self._scalars = 0  # Ops since the last statement that has steps.
        self._accesses: list[Access] = []  # Of the statement that is running.
        self._inputs_read: dict[int, tuple[WorkStep, set[Window]]] = {}
        self.footprints: dict[int, set[Window] | None] = {}  # By node. None if there was too much to keep.

    def submitted(self, task: Task) -> None:
        if not self._workload.on_host:  # On one card, every earlier task has ended.
            self._close_blocks()
        self._scalars = 0
        for node in _unseen_nodes(task, self._nodes):
            after = tuple(sorted(self._nodes[earlier] for earlier in node.after if earlier in self._nodes))
            kernel, rank = self._kernels[node.launch] if node.launch else None, task.rank
            self._nodes[node] = len(self._workload.nodes)
            self._workload.nodes.append(Node(kernel, after, rank, type(node) is Task and kernel is None, node.loops))

    def accessed(self, access: Access) -> None:
        self._accesses.append(access)

    def applied(self, stmt: Apply, inputs: tuple[Any, ...], results: tuple[Any, ...]) -> None:
        if (known := self._statements.get(stmt)) is None:
            self._scalars += 1
            return
        run, own = self._run, known.own
        block = self._running_block() if stmt.in_kernel else self._orchestrator
        if self._scalars:
            block.add(known.scalar, run, self._scalars)
            self._scalars = 0
        if self._accesses:
            for access in self._accesses:
                self._transfer(block, known, access)
            self._accesses.clear()
        if known.crossing:
            block.add(known.crossing[0], run, known.crossing[1], known.crossing[1])
        if known.steers:
            self._steer(inputs, results)
        if own is None:
            return
        if own.activity == "vector":
            self._vector_op(block, known, stmt, [each for each in (*inputs, *results) if _is_tile_value(each)])
        elif own.activity == "cube":
            self._product(block, own, stmt, *(_valid(inputs[index]) for index in known.factors))
        else:
            block.add(own, run)
            block.phases[run.core] += 1

    def _running_block(self) -> _OpenBlock:
        agent = self._run.agent
        if (blocks := self._open.get(agent.task)) is None:
            blocks = self._open[agent.task] = defaultdict(_OpenBlock)
            for index in range(self._run.blocks):
                blocks[index] = _OpenBlock()
        return blocks[agent.block]

    def _share(self, known: _Statement, extents: tuple[int, ...]) -> int:
        """How many of these elements the running core takes on a card."""
        size, axis = math.prod(extents), known.halved_axis
        if axis is None or len(extents) < 2 or extents[axis] < 2:
            return size
        return size // extents[axis] * ((extents[axis] + 1 - self._run.lane) // 2)

    def _transfer(self, block: _OpenBlock, known: _Statement, access: Access) -> None:
        view, writes = access.view, access.kind != "read"
        data, step = view.data, known.store if writes else known.load
        elements = data.size if writes or known.halved_axis is None else self._share(known, data.shape)
        block.add(step, self._run, *_transferred(elements, data.shape, data.strides, data.dtype))
        window = id(view.buffer), view.start, data.shape, data.strides, data.itemsize, writes
        if view.buffer.history is None:
            self._inputs_read.setdefault(id(step), (step, set()))[1].add(window)
            return
        node = self._nodes.get(access.agent.task, _TASKS_WITH_FOOTPRINTS)
        if node < _TASKS_WITH_FOOTPRINTS and (windows := self.footprints.setdefault(node, set())) is not None:
            windows.add(window)
            self.footprints[node] = windows if len(windows) <= _MAX_FOOTPRINT else None

    def _vector_op(self, block: _OpenBlock, known: _Statement, stmt: Apply, tiles: list[Any]) -> None:
        if not (tiles and known.own):
            return
        extents = _valid(tiles[0 if stmt.op.has(Trait.REDUCES_ROWS | Trait.REDUCES_COLUMNS) else -1])
        elements = self._share(known, extents)
        width = max((each.data if isinstance(each, Partial) else each).itemsize for each in tiles)
        # A row's reduction cannot pack several short rows into one repeat.
        rows = max(1, elements // max(1, extents[-1])) if stmt.op.has(Trait.REDUCES_ROWS) else 1
        block.add(known.own, self._run, elements, rows * _up(elements // rows * width, VECTOR_WIDTH))

    def _product(
        self, block: _OpenBlock, step: WorkStep, stmt: Apply, left: tuple[int, ...], right: tuple[int, ...]
    ) -> None:
        batches, (m, k), n = math.prod(np.broadcast_shapes(left[:-2], right[:-2])), left[-2:], right[-1]
        width = max(1, stmt.operand(OperandRole.LEFT).type.dtype.get_bit() // 8)
        rows, columns, depth = _up(m, 16), _up(n, 16), _up(k * width, 32)  # The unit takes 16 by 16 by 32 bytes.
        units = batches * rows * columns * depth * (2 if width == 4 else 1)
        fed = (batches * extent * depth * 16 * 32 for extent in (rows, columns))
        block.add(step, self._run, batches * m * k * n, units, *fed)

    def _steer(self, inputs: tuple[Any, ...], results: tuple[Any, ...]) -> None:
        workload = self._workload
        if results and isinstance(results[0], int | float):
            workload.steering = zlib.crc32(repr(results[0]).encode(), workload.steering)
            return
        for value in inputs:
            data = value.data if isinstance(value, Partial | View) else value
            if isinstance(data, np.ndarray) and data.dtype == np.int32:
                workload.steering = zlib.crc32(data.tobytes(), workload.steering)

    def _close_blocks(self) -> None:
        for task, blocks in self._open.items():
            closed = self._workload.blocks.setdefault(self._nodes[task], [])
            for block in blocks.values():
                key = tuple((*where, *tally[1:]) for where, tally in block.tallies.items())
                closed.append(self._known_blocks.get(key) or self._known_blocks.setdefault(key, block.closed()))
        self._open.clear()

    def workload(self) -> Workload:
        """Call this once, when the run has ended."""
        self._close_blocks()
        self._workload.orchestrator = self._orchestrator.closed()
        for step, windows in self._inputs_read.values():
            self._workload.distinct_bytes[step] += sum(math.prod(shape) * size for _, _, shape, _, size, _ in windows)
        del self._run, self._nodes, self._inputs_read, self._known_blocks
        return self._workload


def _is_tile_value(value: object) -> bool:
    return isinstance(value, np.ndarray | Partial)


def _launched(launch: Launch, arch: str) -> Launched:
    taken = [placement.cores_taken(part.kernel, arch) for part in launch.parts]
    place = launch.parts[0].kernel.loc if launch.parts else launch.loc
    cubes, vectors = min(1, sum(each[0] for each in taken)), min(2, sum(each[1] for each in taken))
    return Launched(launch.name, place.file, place.line, str(launch.loc), cubes, vectors)
