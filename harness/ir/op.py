"""What an op declares about itself. Checks, passes and mutation ask this, and never look at a name."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, Flag, auto

from harness.core.dtypes import DataType

Dtypes = Mapping[str, frozenset[DataType]]  # By architecture.


class Unit(Enum):
    """The part of a core that does an op's work."""

    CUBE = auto()  # Matrix products.
    VECTOR = auto()
    SCALAR = auto()
    MEMORY = auto()  # It allocates, views or moves data.
    CONTROL = auto()  # It orders cores, or only checks something.


class OperandRole(Enum):
    """What a parameter is for. A rule gives it by the parameter's annotation: see `ops.operands.ROLES`."""

    LEFT = auto()  # The operands of a product.
    RIGHT = auto()
    ACCUMULATOR = auto()
    BIAS = auto()
    OVERWRITE = auto()  # A condition under which the accumulator's old value is ignored.
    MASK = auto()
    SCRATCH = auto()
    SHAPE_ONLY = auto()  # A tile that gives the result its shape, and is not read.
    TARGET = auto()  # What a store writes to.
    STORED = auto()  # What it writes.
    UNFOLDING = auto()  # How it spreads a flat tile over more axes.
    ATOMIC = auto()
    OFFSET = auto()
    SWAPPED_AXIS = auto()
    SLOT = auto()  # The slot of a declared allocation that its first operand is bound to.
    VALID_EXTENT = auto()
    PADDING = auto()
    LAYOUT = auto()  # When given, the tile does not have the usual layout of its memory.
    MEMORY = auto()  # Where its result lies. With None, the compiler chooses that by the result's uses.
    CACHE_POLICY = auto()
    PHASE = auto()
    ROUNDING = auto()
    COMPARISON = auto()
    SWITCH = auto()  # A flag that changes the result.


class Trait(Flag):
    NONE = 0
    ORDERED = auto()  # Swapping its first two operands changes the result.
    OMISSIBLE = auto()  # A kernel that forgot it would still compile.
    REDUCES_ROWS = auto()  # Each row becomes one element.
    REDUCES_COLUMNS = auto()
    CONVERTS = auto()  # It changes the dtype.
    FILLS = auto()  # It makes a tile of one value.
    WINDOW = auto()  # Its result is a part of its first operand.
    MOVES = auto()  # It copies a tile to a memory that the kernel names.
    LOADS_WHOLE = auto()  # The load that the compiler adds when tensor-level code computes with a whole tensor.
    STORES = auto()  # It writes a whole tile at an offset.
    ONE_ELEMENT = auto()  # It reads or writes a single element.
    INDEXES_MEMORY = auto()  # Which elements of global memory it touches depends on a tile or tensor of indices.
    BY_POSITION = auto()  # It makes a tile whose values depend on where they are in it.
    CROSSES_LANES = auto()  # It carries a tile between the cube core and the lanes of a `pl.split_aiv` region.
    MIXES_LEVELS = auto()  # It takes tile-level operands although it is a tensor-level op.
    SORTS = auto()  # It orders values, and so moves the indices that go with them.
    DECIDES = auto()  # Its float result jumps with its operands. Any op from floats to integers does so unasked.
    ORDERS_PIPES = auto()  # It orders the pipes inside one core, so the compiler must not move work across it.
    JOINS_BLOCKS = auto()  # It is a barrier for the blocks of a launch.
    SIGNALS_RANKS = auto()  # It signals another rank, or waits for one.
    NARROWS = auto()  # It changes the valid shape of a tile that it is given, as well as that of its result.
    MAKES_A_TASK = auto()  # In a card's orchestrator, it is a kernel of its own.
    COLLECTIVE = auto()  # Every rank makes this call, and it has signals of its own.
    DEFERS = auto()  # Its wait keeps the task from ending, and does not hold up the kernel.
    ON_HOST = auto()  # Only a host orchestrator may call it.


class Gives(Enum):
    """What an op's result stands for, where that is more than a value computed from its operands."""

    EXTENT = auto()
    BLOCK = auto()  # Which block of its launch is running.
    LANE = auto()  # Which of the two vector lanes is running.
    WORLD_SIZE = auto()
    BUFFER = auto()  # The memory that windows are made of.
    CONTEXT = auto()  # A window's group of ranks.
    BOTH_LANES = auto()  # A value that has left its `pl.split_aiv` region, of which each lane has its own.
    OWN_LANE = auto()  # The running lane's part of such a value.


@dataclass(frozen=True)
class Op:
    """Made by `ops.registry.Family`."""

    spellings: tuple[str, ...]
    name: str
    parameters: tuple[str, ...] = ()
    roles: tuple[OperandRole | None, ...] = ()  # One for each parameter.
    unit: Unit = Unit.VECTOR  # An op of the cube unit is a product, and has a `Left` and a `Right` parameter.
    traits: Trait = Trait.NONE
    gives: Gives | None = None
    # Those that its first tile or tensor (with none, its result) may have, accumulators and masks aside.
    dtypes: Dtypes | None = None
    keywords: Mapping[str, str] = field(default_factory=dict)  # Other names for its parameters.
    levels: frozenset[str] = frozenset()  # Which of "tile" and "tensor" it is written at.
    updates: bool = False  # Its result replaces its first operand, even when the kernel does not assign it.
    in_place: bool = False  # Its result may take the buffer of an operand that is not used again.
    near: str | None = None  # The name of an op that it is easily mistaken for, which a mutant puts in its place.
    neutral: int | None = None  # A second operand with which it and the near op give the same.
    symbol: str | None = None  # The operator that users write for it.
    folded: str | None = None  # If the compiler folds it on known operands: the spelling of the op that it then is.

    def __hash__(self) -> int:
        return hash(self.spellings)

    @property
    def internal(self) -> bool:
        """Whether only the front end writes it."""
        return self.spellings[0].startswith("ir.")

    def has(self, traits: Trait) -> bool:
        """Whether it has any of these."""
        return bool(self.traits._value_ & traits._value_)
