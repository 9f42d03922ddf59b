import math

import numpy as np
import pytest
import torch
from verdict_kit import BF16, FP16, FP32, against, errors, judged, randn, reference_of, text, warnings

from harness import compare
from harness.core.finding import CaseError


@pytest.mark.parametrize("dtype", [FP16, BF16, FP32, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_ulp_counts_representable_values(dtype):
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[dtype.itemsize]
    edges = torch.tensor([1.0, -2.0, torch.finfo(dtype).tiny], dtype=torch.float64).to(dtype).view(bits)
    expected, got = (edges - 1).view(dtype), (edges + 2).view(dtype)
    assert against(got, expected, compare.ulp(3)).tolerance_used == 1
    assert "3 of 3 elements are more than 2 ULP off" in text(against(got, expected, compare.ulp(2)))


def test_ulp_across_zero_and_at_infinity():
    least, most = torch.tensor([2.0**-24, 1], dtype=FP16), torch.tensor([65504, 1], dtype=FP16)
    assert against(least * torch.tensor([-1, 1]), least, compare.ulp(4)).tolerance_used == 0.5
    assert errors(against(torch.tensor([math.inf, 1], dtype=FP16), most, compare.ulp(4)))


@pytest.mark.parametrize(
    "where",
    [np.s_[:, :5], torch.arange(8) < 5, lambda t: np.s_[:, : t["x"].shape[1] - 3]],
    ids=["index", "mask", "function"],
)
def test_region(where):
    x = randn(4, 8)
    got = x.clone()
    got[:, 5:] = math.nan
    verdict = against(got, x, compare.region(where))
    assert not verdict.findings and verdict.compared == 20
    got[3, 4] += 1
    assert "1 of 20" in text(against(got, x, compare.region(where)))


def test_region_takes_another_comparator_and_must_not_be_empty():
    x = torch.arange(8)
    assert not errors(against(x + 1 + 9 * (x > 3), x, compare.region(np.s_[:4], compare.ulp(1))))
    assert errors(against(x, x, compare.region(np.s_[:0]))) == ["vacuous"]


def test_nested_regions_select_what_they_share_and_leave_the_inner_one_alone():
    x, inner = torch.arange(8.0), compare.region(np.s_[2:], compare.ulp(0))
    assert "3 of 3 elements are more than 0 ULP off" in text(against(x + 1, x, compare.region(np.s_[:5], inner)))
    assert "6 of 6 elements" in text(against(x + 1, x, inner))


@pytest.mark.parametrize(
    ("got", "settings", "passes"),
    [([1, 3, 4], {}, True), ([3, 1, 0], {}, True), ([1, 1, 0], {}, False), ([1, 3, 2], {}, False),
     ([1, 3, 9], {}, False),
     ([1, 3, -1], {}, False), ([0, 1, 3], {}, False), ([0, 1, 3], {"ordered": False}, True),
     ([0, 4, 3], {"ordered": False}, False), ([1, 3, 2], {"atol": 1.0}, True), ([1, 3, 3], {"atol": math.inf}, False)],
)  # fmt: skip
def test_top_k_accepts_any_choice_among_ties(got, settings, passes):
    scores, got = torch.tensor([[5.0, 9, 4, 9, 5]]), torch.tensor([got], dtype=torch.int32)
    ref = reference_of(lambda x: x.topk(3).indices, got, compare.top_k("x", **settings), x=scores)
    assert errors(judged(ref, got)) == ([] if passes else ["mismatch"])


@pytest.mark.parametrize(
    ("count", "error", "words"), [(2, 0.1, ""), (3, 0.1, "where 2 may"), (1, 0.6, "cap of 0.5"), (1, math.nan, "NaN")]
)
def test_outliers(count, error, words):
    x = randn(200)
    verdict = against(x + torch.where(torch.arange(200) < count, error, 0), x, compare.outliers(0.01, cap=0.5))
    assert errors(verdict) == (["mismatch"] if words else []) and words in text(verdict)


def asserting(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0.1)


@pytest.mark.parametrize("function", [asserting, lambda a, b: (a - b).abs() < 0.1, lambda a, b: torch.dist(a, b) < 0.5])
def test_a_function_of_the_user_s(function):
    x = randn(16)
    x[3] = math.nan
    assert not errors(against(x + 0.05, x, function))
    assert "[7]: got" in text(against(x + (torch.arange(16) == 7), x, function))


def test_a_function_that_accepts_everything_is_a_warning_and_absorbs_no_nan():
    x = randn(4)
    assert warnings(against(x, x, lambda a, b: None)) == ["vacuous"]
    assert errors(against(x * math.nan, x, lambda a, b: True)) == ["mismatch"]


@pytest.mark.parametrize(
    ("comparator", "kind", "words"),
    [(lambda a, b: 0.3, "golden", "must return a bool"), (lambda a, b: a[9], "golden", "IndexError"),
     ("ulp", "signature", "takes a comparator"), (compare.ulp, "signature", "takes a comparator"),
     (compare.region(np.s_[0, 0]), "golden", "the region of 'y'"), (compare.top_k("xx"), "golden", "did you mean 'x'")],
)  # fmt: skip
def test_a_faulty_comparator_is_a_finding(comparator, kind, words):
    with pytest.raises(CaseError) as caught:
        against(torch.arange(4), torch.arange(4), comparator)
    assert caught.value.findings[0].kind == kind and words in str(caught.value)


@pytest.mark.parametrize(
    "make", [lambda: compare.ulp(-1), lambda: compare.outliers(1, cap=1), lambda: compare.outliers(0.1, cap=math.inf)]
)
def test_a_budget_without_a_limit_is_refused(make):
    with pytest.raises(ValueError, match="takes a"):
        make()
