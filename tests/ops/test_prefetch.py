import pytest
import torch
from familykit import SEEDS
from hypothesis import given
from hypothesis import strategies as st
from opkit import Global, covers, quick, run, sample

START = "context = pl.prefetch.make_context()\nevent = pl.prefetch.async_prefetch(a, context)\n"


@covers("prefetch.make_context", "prefetch.async_prefetch", "prefetch.session", "prefetch.wait")
@quick
@given(st.sampled_from(["FP32", "FP16", "INT8"]), st.sampled_from([32, 128]), SEEDS)
def test_a_prefetch_completes_and_changes_nothing(dtype, count, seed):
    a = sample((1, count), dtype, seed)
    wait = "if pl.prefetch.wait(event, pl.prefetch.session(context)):\n"
    copy = f"    pl.store(pl.load(a, [0, 0], [1, {count}]), [0, 0], y)\n"
    got = run(START + wait + copy + "None", a=Global(a), y=Global(torch.zeros_like(a), "Out"))
    got.equals(a, output="y")
    got.equals(a, output="a")


@pytest.mark.parametrize(
    ("rows", "text", "words"), [(2, "None", "one row"), (1, "pl.prefetch.wait(event, context)\nNone", "the session")]
)
def test_refusals(rows, text, words):
    got = run(START + text, a=Global(torch.ones(rows, 8)))
    assert got.kinds == {"syntax"}
    assert words in got.text
