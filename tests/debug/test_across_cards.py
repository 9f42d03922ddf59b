"""Histories and probes name the rank, and follow an element from card to card."""

import linecache

import pytest
import rankkit
import torch
from debugkit import history, origins
from rankkit import ARGUMENTS, X, copy, on, on_card

import harness
from harness import PTOTestCase, TensorSpec, TestRunner

SWAP = f"""
    pld.tile.remote_store(pl.sqrt(pl.abs(pl.load(x, [0, 0], [4, 16]))), data, ahead, [0, 0])  # send
    pld.system.notify(cells, ahead, [0, 0], 1, op=ADD)
    pld.system.wait(cells, [0, 0], 1, cmp=GE)
    {copy("data", "out")}
    """


class Ranks(PTOTestCase):
    def __init__(self, body, ranks=2):
        super().__init__(on(ranks))
        work, card = on_card("work", body, kind="InCore"), on_card("card", f"self.work({ARGUMENTS})")
        self.program, self.x = rankkit.program(work, card, ranks=ranks), X[:ranks]

    def define_tensors(self):
        shape = list(self.x.shape)
        return [TensorSpec("x", shape, torch.float32, self.x), TensorSpec("out", shape, torch.float32, is_output=True)]

    def get_program(self):
        return self.program

    def compute_expected(self, tensors, params=None):
        tensors["out"].fill_(1)[1, 2, 3] = 1000


@pytest.mark.parametrize("steps", [10_000, 20])
def test_an_element_is_followed_to_the_rank_that_sent_it(monkeypatch, steps):
    monkeypatch.setattr("harness.debug.steps.MAX_STEPS", steps)
    text = history(TestRunner().run(Ranks(SWAP)))
    assert text.startswith("out[1, 2, 3] was last written here") and "on rank 1.\n" in text
    assert "It came from x[0, 2, 3]." in text and "(on rank 0)" in text


def test_a_nan_is_born_on_another_rank():
    case = Ranks(SWAP.replace("pl.abs", "pl.neg"))
    case.x = -torch.ones(2, 4, 16).index_put(tuple(torch.tensor([[0], [2], [3]])), torch.tensor(-4.0))
    assert "sqrt(-4) is nan" in (found := origins(TestRunner().run(case))["send"]) and found.endswith("on rank 0")


@pytest.mark.parametrize("ranks", [2, 3, 4, 5])  # Which of them have to wait in the collective depends on their number.
def test_an_element_is_followed_through_a_collective(ranks):
    body = f"data = {copy('x', 'data')}\ndata = pld.tensor.allreduce(data, cells)\n{copy('data', 'out')}"
    assert f"It came from x[0:{ranks}, 2, 3]." in history(TestRunner().run(Ranks(body, ranks)))


def test_a_probe_has_the_rank():
    case = Ranks(SWAP)
    lines = linecache.getlines(case.program.loc.file)
    line = next(number for number, text in enumerate(lines, 1) if "# send" in text)
    with harness.probe(f"{case.program.loc.file}:{line}", "rank == 1") as found:
        TestRunner().run(case)
    (sent,) = found
    assert sent.rank == 1 and "on rank 1" in sent.where and torch.equal(sent.value, X[1].abs().sqrt())
