"""What a call does to the pipes and barriers between cores, as far as that is known before the run."""

from typing import NamedTuple

from harness.core.dtypes import DataType

TO_VECTOR, TO_CUBE = 1, 2  # The directions of a pipe, which are the bits of `dir_mask`.


class Epilogue(NamedTuple):
    """What becomes of an accumulator on its way to the vector side."""

    written: str  # In the kernel's terms.
    source: DataType | None  # None for any.
    result: DataType | None  # None if it keeps its dtype.
    relu: bool
    scale: str = ""  # The op that sets it.


class PipeSetup(NamedTuple):
    pipe: int
    side: str  # "aic" or "aiv".
    directions: int
    slots: int
    slot_size: int
    epilogue: Epilogue | None = None

    def carries(self, pushed: DataType) -> DataType:
        return (self.epilogue and self.epilogue.result) or pushed


class Transfer(NamedTuple):
    """A push to a pipe, or a pop from it."""

    pipe: int
    direction: int
    pushes: bool
    split: int

    @property
    def side(self) -> str:
        return "aic" if (self.direction == TO_VECTOR) == self.pushes else "aiv"


class Release(NamedTuple):
    """Frees the slot that the call's first argument was popped from."""

    pipe: int


class Reservation(NamedTuple):
    name: str
    size: int


class PeerBuffer(NamedTuple):
    """Names the reservation of another function."""

    name: str
    function: str


class Barrier(NamedTuple):
    core_type: str
    hard: bool  # It waits for every core of that type on the card.


class Builtin(NamedTuple):
    """A collective in a host orchestrator. The real compiler dispatches a program of this name for it."""

    name: str
    once: bool = False  # It cannot use its signal a second time.


Signal = PipeSetup | Transfer | Release | Reservation | PeerBuffer | Barrier | Builtin
