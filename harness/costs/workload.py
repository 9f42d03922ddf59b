"""The work of a run: what each block of each task does, statement by statement, and which tasks wait for which.

The record holds amounts and no times, so `timing` can put a time on it under any set of speeds.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from harness.card.graph import Loops

Side = Literal["cube", "vector"]
# `element` is a scalar read or write of global memory. `crossing` takes a tile from one side of a cluster to the other.
Activity = Literal["load", "store", "element", "cube", "vector", "scalar", "crossing", "barrier"]

L2_LINE = 512  # Bytes. A transfer takes whole lines.


class KernelLoop(NamedTuple):
    """A loop of a kernel, or with no `line` the kernel's body."""

    file: str
    line: int | None
    stages: int
    trips: int | None  # None if only the run knows.
    outer: KernelLoop | None = None

    @property
    def nest(self) -> tuple[KernelLoop, ...]:
        """The kernel's body, the loops around this one, and this one."""
        return (*self.outer.nest, self) if self.outer else (self,)


class WorkStep(NamedTuple):
    """One thing that a statement of a kernel does."""

    file: str
    line: int
    activity: Activity
    side: Side  # For a crossing, the side that receives.
    loop: KernelLoop
    writes: bool = False
    shared_by: int = 1  # Lanes that each do a part of it on a card, though it is simulated once.
    statement: int = 0  # Tells apart the statements of one line.


class Tally(NamedTuple):
    """How much of a step one core of one block did between two barriers."""

    step: WorkStep
    phase: int
    lane: int
    calls: int
    amount: int  # Bytes, multiply-adds or elements.
    units: int  # Bytes in whole L2 lines, blocks of the cube unit, or repeats of the vector unit.
    operand_bytes: tuple[int, int] = (0, 0)  # Of a product's left and right factors.


Block = tuple[Tally, ...]


class Node(NamedTuple):
    """A task. With no `kernel` it is a join of many edges, or if it `stalls`, a wait of the orchestrator."""

    kernel: int | None
    after: tuple[int, ...]
    rank: int | None
    stalls: bool = False
    loops: Loops = None  # Around its launch.


class Launched(NamedTuple):
    """What is known before the run of the tasks of one `Launch`."""

    name: str
    file: str
    line: int
    launched_at: str
    cubes: int  # The cores that one block takes.
    vectors: int


@dataclass
class Workload:
    name: str
    arch: str
    on_host: bool
    kernels: list[Launched] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)  # In the order of submission.
    blocks: dict[int, list[Block]] = field(default_factory=dict)  # By node. Equal blocks are one object.
    orchestrator: Block = ()
    distinct_bytes: Counter[WorkStep] = field(
        default_factory=Counter
    )  # Of the inputs that a load reads, each window once.
    steering: int = 0  # A checksum of the tensor data that became scalars or indices.

    def distinct_blocks(self, kernel: int | None = None) -> list[tuple[Block, int]]:
        """Each different block, of one kernel or of all, with the number of times that it runs."""
        nodes = (node for node in self.blocks if kernel in (None, self.nodes[node].kernel))
        blocks = [block for node in nodes for block in self.blocks[node]]
        by_identity = {id(block): block for block in blocks}
        return [(by_identity[key], count) for key, count in Counter(map(id, blocks)).items()]
