import math
import struct
import zlib

import numpy as np
import pytest
import torch
from verdict_kit import BF16, against, judged, randn, reference_of, text

from harness import cast
from harness.core.engine import Execution
from harness.core.finding import Finding
from harness.verdict import judge

X = randn(64, 64)


def spoiled(*places, by=None):
    got = X.clone()
    for place in places:
        got[place] = randn(64, 64, seed=1)[place] if by is None else by
    return got


@pytest.mark.parametrize(
    ("got", "words"),
    [
        (spoiled(3, np.s_[8:16]), "whole rows are wrong: 3, 8..15\n"),
        (spoiled(np.s_[:, 60:]), "whole columns are wrong: 60..63 (the tail of 64)"),
        (spoiled(np.s_[16:32, 32:], np.s_[48:, :32]), "whole 16x32 tiles are wrong, at [16, 32], [48, 0]"),
        (spoiled(np.s_[63:], np.s_[62, 40:]), "the tail is wrong: the last 88 of 4096 elements"),
        (spoiled(np.s_[5:8, 9:12]), "all lie in [5:8, 9:12]"),
        (X.T, "the transpose"),
        (X.roll(1, 1), "shifted by +1 along axis 1"),
        (X * 0.125, "constant factor, 0.125"),
        (X + 3, "plus a constant, 3"),
        (spoiled(5, by=0), "still hold what the buffer started with, zeros"),
        (spoiled(5, by=7), "they are all 7"),
        (spoiled((1, 2), by=math.nan), "1 of them is NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_wrong_elements_have_in_common(got, words):
    assert words in text(against(got, X))


def test_scattered_errors_get_no_guess():
    message = text(against(X + (randn(64, 64, seed=1) > 1) * randn(64, 64, seed=2), X))
    assert message.splitlines()[6].startswith("    map")


def test_a_transpose_that_is_not_square():
    x = randn(16, 48)
    assert "the transpose" in text(against(x.T.reshape(16, 48), x))


def test_one_ulp_at_ties_is_explained():
    x = 1 + torch.arange(256.0) / 256
    verdict = judged(reference_of(lambda x: x, x.to(BF16), x=x), cast(x, BF16), rtol=0, atol=0)
    assert "64 of 256" in text(verdict)
    assert "ties that the kernel rounds away from zero and the golden to even" in text(verdict)


def test_the_maps_keep_a_single_wrong_element():
    x = randn(1000, 1000)
    got = x.clone()
    got[999, 0] = math.nan
    verdict = against(got, x)
    rows = [line.strip() for line in text(verdict).splitlines() if line.endswith("|")]
    assert len(rows) == 16 and rows[-1].startswith("945 |!..") and "".join(rows).count("!") == 1
    png = verdict.heat_maps["y"]
    width, height = struct.unpack(">II", png[16:24])
    lines = np.frombuffer(zlib.decompress(png[41:-16]), np.uint8).reshape(height, 1 + 3 * width)
    assert np.argwhere(lines[:, 2::3] == 0).tolist() == [[height - 1, 0]]


def test_the_engine_is_asked_about_the_worst_element_only_after_a_failure():
    asked, note = [], Finding("mismatch", "error", "stored here", "kernel.py", 3)
    ref = reference_of(lambda x: x, X, x=X)

    def run(got, **settings):
        return judge(ref, Execution({"y": got}, "test", trace=lambda *at: asked.append(at) or [note]), **settings)

    got = spoiled(2)
    got[9, 4] = 99
    assert not run(X).heat_maps and not run(got, explain=False).heat_maps and not asked
    assert run(got).findings[1] == note and asked == [("y", (9, 4))]


@pytest.mark.parametrize("shape", [(), (1,), (7,), (3, 1), (2, 3, 4, 5)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.bool, torch.float8_e5m2])
def test_any_shape_can_be_explained(shape, dtype):
    verdict = against(torch.zeros(shape).to(dtype), torch.ones(shape).to(dtype))
    assert f"{math.prod(shape)} of {math.prod(shape)} elements" in text(verdict) and verdict.heat_maps["y"]
