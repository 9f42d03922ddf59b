"""The dense golden against loops over scalars, and the goldens of the four steps against the dense one."""

import math

import pytest
import torch

from golden import attention_steps as steps
from golden.paged_attention import paged_attention

HEADS, HEAD_DIM, BLOCK_SIZE, SCALE = 4, 5, 3, 0.7
TABLE = torch.tensor([[4, 0, 2], [5, -1, -1], [1, 3, -1]])
LENGTHS = torch.tensor([8, 1, 6])


def draw(*kv_heads):
    generator = torch.Generator().manual_seed(0)
    shapes = [(3, HEADS, HEAD_DIM), *[(6, BLOCK_SIZE, *kv_heads, HEAD_DIM)] * 2]
    return [torch.randn(shape, generator=generator, dtype=torch.float64) for shape in shapes]


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_against_loops(kv_heads):
    query, keys, values = draw(kv_heads)
    got = paged_attention(query, keys, values, TABLE, LENGTHS, SCALE)
    for sequence, length in enumerate(LENGTHS.tolist()):
        for head in range(HEADS):
            places = [(TABLE[sequence, t // 3], t % 3, head * kv_heads // HEADS) for t in range(length)]
            weights = [math.exp(SCALE * sum(query[sequence, head] * keys[place])) for place in places]
            expected = sum(weight * values[place] for weight, place in zip(weights, places, strict=True))
            torch.testing.assert_close(got[sequence, head], expected / sum(weights), rtol=1e-12, atol=1e-12)


def test_nothing_past_the_context_is_used():
    query, keys, values = draw()
    before = paged_attention(query, keys, values, TABLE, LENGTHS, SCALE)
    for cache in keys, values:
        cache[2, 2:] = cache[5, 1:] = math.nan
    assert torch.equal(paged_attention(query, keys, values, TABLE, LENGTHS, SCALE), before)


def test_narrow_inputs_are_computed_in_fp32():
    narrow = [tensor.bfloat16() for tensor in draw()]
    exact = paged_attention(*(tensor.double() for tensor in narrow), TABLE, LENGTHS, SCALE)
    torch.testing.assert_close(paged_attention(*narrow, TABLE, LENGTHS, SCALE), exact.float())


@pytest.mark.parametrize("length", [0, 10])
def test_a_context_that_the_table_cannot_hold(length):
    with pytest.raises(ValueError, match=f"sequence 1 has {length} tokens"):
        paged_attention(*draw(), TABLE, torch.tensor([8, length, 6]), SCALE)


def test_the_four_steps_compose_to_dense_attention():
    query, keys, values = draw()
    dense = paged_attention(query, keys, values, TABLE, LENGTHS, SCALE)
    for sequence, length in enumerate(LENGTHS.tolist()):
        running = None
        for page, start in zip(TABLE[sequence], range(0, length, BLOCK_SIZE), strict=False):
            scores = steps.qk_matmul(query[sequence], keys[page])
            weights, peak, total = steps.softmax_prepare(scores, SCALE, min(length - start, BLOCK_SIZE))
            assert (weights.amax(1) == 1).all()
            running = steps.online_update(running, steps.Partial(peak, total, steps.pv_matmul(weights, values[page])))
        torch.testing.assert_close(running.result(), dense[sequence], rtol=1e-12, atol=1e-12)
        logits = query[sequence] @ keys[TABLE[sequence]].flatten(0, 1)[:length].T * SCALE
        torch.testing.assert_close(running.peak[:, 0], logits.amax(1))
