"""What is kept for looking into a failure: the last direct calls of kernels, and names for a debugger's prompt."""

from __future__ import annotations

import builtins
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from harness.core.ambient import Ambient

if TYPE_CHECKING:
    import torch

    from harness.debug.calls import WatchedCalls


@contextmanager
def at_hand(names: Mapping[str, object]) -> Iterator[None]:
    """Offer names to a debugger. As builtins they are there in every frame, and hide no variable of the user's."""
    added = {name: value for name, value in names.items() if name not in vars(builtins)}
    vars(builtins).update(added)
    try:
        yield
    finally:
        for name in added:
            del vars(builtins)[name]


def announcement(names: Mapping[str, object]) -> str:
    return f"pto-harness: you can look at {', '.join(names)}. Tensors are in dicts, by name"


def quits_debugger(error: Exception) -> bool:
    """Whether the user left a debugger, which is no fault of a case. Told by name, as pytest may not be imported."""
    return (type(error).__module__, type(error).__name__) in (("bdb", "BdbQuit"), ("_pytest.outcomes", "Exit"))


@dataclass
class RecentCalls:
    """Holds the direct calls of the present test or script. Torch is not imported until they are watched."""

    is_script: bool = False  # It is watched as soon as it defines a kernel.
    watched: WatchedCalls | None = None

    def watch(self) -> WatchedCalls:
        """From now on, what this thread computes with torch and compares is noted."""
        from harness.debug.calls import WatchedCalls

        self.watched = self.watched or WatchedCalls()
        self.watched.comparisons.start()
        return self.watched

    def clear(self) -> None:
        if self.watched:
            self.watched.comparisons.stop()
        self.watched = None

    def last_tensors(self) -> dict[str, dict[str, torch.Tensor]]:
        """The inputs and the outputs of the last call, for a debugger."""
        last = self.watched.calls[-1] if self.watched and self.watched.calls else None
        return {"inputs": last.inputs, "actual": last.execution.outputs} if last and last.execution else {}


RECENT_CALLS = Ambient[RecentCalls | None](None)
