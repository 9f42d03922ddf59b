"""A huge case may pass on a sample of its derivation, but only where the whole derivation would pass it too."""

import math

import pytest
import torch
from verdict_kit import BF16, casts, errors, judged, randn, reference_of

from harness.verdict.bound import sample


@pytest.fixture(autouse=True)
def small_is_huge(monkeypatch):
    monkeypatch.setattr(sample, "HUGE", 1 << 20)


def attention(values=lambda v: v, shortening=20):
    """The reference, and the rounded probabilities and the values of a right kernel."""
    q, k = randn(8, 16, 64, dtype=BF16), randn(8, 1024, 64, seed=1, dtype=BF16)
    lengths = 1024 - shortening * torch.arange(8)

    def weights(q, k):
        scores = q.float() @ k.float().mT / 16
        return scores.masked_fill(torch.arange(1024) >= lengths[:, None, None], -math.inf).softmax(-1)

    v = values(randn(8, 1024, 64, seed=2)).to(BF16)
    ref = reference_of(lambda q, k, v: weights(q, k) @ v.float(), q.float(), q=q, k=k, v=v)
    return ref, weights(q, k).to(BF16).float(), v.float()


def test_the_sample_is_nowhere_wider_than_the_derivation():
    ref, _, _ = attention()
    assert (ref.sampled_bounds(casts(BF16))["y"].allowed <= ref.bounds(casts(BF16))["y"].allowed).all()


@pytest.mark.parametrize(
    "unlike",
    [{"values": lambda v: v + 3}, {"values": lambda v: v * torch.logspace(-3, 3, 64)}, {"shortening": 140}],
    ids=["offset", "scaled", "ragged"],
)
def test_rows_or_columns_of_another_kind_get_the_derivation(unlike):
    ref, weights, v = attention(**unlike)
    assert not ref.sampled_bounds(casts(BF16))
    assert not errors(judged(ref, weights @ v, casts(BF16)))


def test_a_right_result_needs_no_derivation():
    ref, weights, v = attention()
    verdict = judged(ref, weights @ v, casts(BF16))
    assert not verdict.findings and not ref.has_bounds(casts(BF16))


@pytest.mark.parametrize("fault", ["one key short", "too large", "no cast to explain it"])
def test_a_wrong_result_fails(fault):
    ref, weights, v = attention()
    got, roundings = {
        "one key short": (weights[..., 1:] @ v[:, 1:], casts(BF16)),
        "too large": (weights @ v * 1.006, casts(BF16)),
        "no cast to explain it": (weights @ v, []),
    }[fault]
    assert errors(judged(ref, got, roundings)) == ["mismatch"]


def test_sampling_leaves_the_inputs_as_they_were():
    a, b = randn(64, 1 << 14), randn(1 << 14, 64, seed=1, dtype=BF16)
    before = a.clone()
    ref = reference_of(lambda a, b: a.mul_(2) @ b.float(), torch.zeros(64, 64), a=a, b=b)
    assert not ref.sampled_bounds(casts(BF16))
    assert torch.equal(a, before)
