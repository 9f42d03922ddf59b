"""Runs a kernel with batches and without, and compares the two."""

from contextlib import contextmanager
from unittest import mock

import torch
from hypothesis import settings
from simkit import simulate

from harness.card.speculation import Speculation
from harness.sim import lockstep

# `n` holds small numbers in no order, of which iteration `i` chooses one.
GIVEN = {"n": torch.tensor([3, 0, 5, 1, 0, 7, 2, 4] * 4, dtype=torch.int32), "m": 0}
CHOSEN = "pl.cast(pl.read(n, [i]), pl.INDEX)"


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


@contextmanager
def eagerly():
    """Batch whatever can be batched, even where that is slower. Gives the spy of commits."""
    with (
        mock.patch.object(lockstep, "COST_FACTOR", 0),
        mock.patch.object(Speculation, "commit", autospec=True, side_effect=Speculation.commit) as commit,
    ):
        yield commit


def bits(tensor):
    return tensor.contiguous().view(torch.uint8)


def same_both_ways(signature, body, given, **options):
    """Gives the run, and how many batches it had. Those of a second run, which tries a miscompile, do not count."""
    with eagerly() as commit:
        quick = simulate(signature, body, given=given, deterministic=True, **options)
    assert quick.compiled, quick.text
    plain = simulate(signature, body, given=given, deterministic=True, no_shortcuts=True, **options)
    assert quick.text == plain.text
    for name in plain.tensors:
        assert torch.equal(bits(quick.tensors[name]), bits(plain.tensors[name])), name
    machines = [call.args[0]._machine for call in commit.call_args_list]
    return quick, machines.count(machines[0]) if machines else 0
