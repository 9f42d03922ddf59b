import itertools
import math

import pytest
import torch

from golden.neighbourhood import neighbourhood_attention


def keys_of(query, length, window, dilation, causal):
    """By choosing among the members of the query's group, with none of the golden's index arithmetic."""
    group = [j for j in range(length) if (j - query) % dilation == 0]
    if causal:
        return [j for j in group if j <= query][-window:]
    return sorted(sorted(group, key=lambda j: (abs(j - query), j))[:window])


def brute_force(q, k, v, window, dilation, causal, bias, scale):
    out, lse = torch.zeros_like(q), torch.zeros_like(q[..., 0])
    lengths = q.shape[1:-2]
    for b, *query, h in itertools.product(*map(range, q.shape[:-1])):
        total = 0.0
        for key in itertools.product(*map(keys_of, query, lengths, window, dilation, causal)):
            score = scale * float(q[(b, *query, h)] @ k[(b, *key, h)])
            if bias is not None:
                steps = [(j - i) // d + w - 1 for i, j, d, w in zip(query, key, dilation, window, strict=True)]
                score += float(bias[(h, *steps)])
            total += math.exp(score)
            out[(b, *query, h)] += math.exp(score) * v[(b, *key, h)]
        out[(b, *query, h)] /= total
        lse[(b, *query, h)] = math.log(total)
    return out, lse


@pytest.mark.parametrize(
    ("lengths", "window", "dilation", "causal", "with_bias"),
    [
        ([11], [3], [3], [False], True),
        ([9], [4], [2], [False], False),
        ([5], [5], [1], [False], True),
        ([10], [3], [2], [True], False),
        ([7, 5], [3, 5], [2, 1], [False, False], True),
        ([5, 7], [2, 3], [1, 2], [True, False], False),
        ([3, 4, 6], [3, 3, 3], [1, 1, 2], [False, False, False], True),
        ([4, 5, 3], [3, 2, 2], [1, 2, 1], [False, True, True], False),
    ],
)
def test_agrees_with_a_loop(lengths, window, dilation, causal, with_bias):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, *lengths, 2, 4, dtype=torch.float64)
    bias = torch.randn(2, *(2 * w - 1 for w in window), dtype=torch.float64) if with_bias else None
    arguments = q, k, v, window, dilation, causal, bias, 0.3
    torch.testing.assert_close(neighbourhood_attention(*arguments), brute_force(*arguments))


@pytest.mark.parametrize(
    ("window", "dilation", "causal", "expected"),
    [
        (3, 1, False, "012 012 123 234 345 456 456"),
        (3, 2, False, "024 135 024 135 246 135 246"),
        (4, 1, False, "0123 0123 0123 1234 2345 3456 3456"),
        (3, 2, True, "0 1 02 13 024 135 246"),
    ],
)
def test_known_windows(window, dilation, causal, expected):
    v = torch.eye(7).view(1, 7, 1, 7)
    out, _ = neighbourhood_attention(torch.zeros_like(v), v, v, [window], [dilation], [causal])
    assert ["".join(map(str, row.nonzero().flatten().tolist())) for row in out.view(7, 7)] == expected.split()


def test_defaults_and_narrow_inputs():
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 1, 6, 1, 16).bfloat16()
    expected = brute_force(q.float(), k.float(), v.float(), [3], [1], [False], None, 0.25)
    torch.testing.assert_close(neighbourhood_attention(q, k, v, [3]), expected)


def test_a_window_wider_than_its_axis_is_refused():
    q = torch.zeros(1, 5, 1, 4)
    with pytest.raises(ValueError, match="window of 3 at dilation 2"):
        neighbourhood_attention(q, q, q, [3], [2])
