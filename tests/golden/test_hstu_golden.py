import itertools
import math

import pytest
import torch

from golden.hstu import hstu_mask, hstu_paged_attention

PAGE, HEADS, DIM = 4, 2, 3
# History, new history rows among the queries, targets.
SEQUENCES = [(9, 3, 5), (4, 4, 0), (1, 0, 3), (8, 8, 2), (0, 0, 2)]


def sees(i, j, history, group, contexts):
    if i >= history:
        return j < history or (j <= i and (j - history) // group == (i - history) // group)
    return j < history if i < contexts else j <= i


@pytest.mark.parametrize(("group", "contexts"), [(1, 0), (2, 0), (3, 2)])
def test_agrees_with_a_loop(group, contexts):
    torch.manual_seed(0)
    starts = [0, *itertools.accumulate(new + targets for _, new, targets in SEQUENCES)]
    offsets = [0, *itertools.accumulate(math.ceil(history / PAGE) for history, _, _ in SEQUENCES)]
    q, k, v = torch.randn(3, starts[-1], HEADS, DIM, dtype=torch.float64)
    cache = torch.randn(offsets[-1] + 2, 2, PAGE, HEADS, DIM, dtype=torch.float64)
    page_ids = torch.randperm(len(cache), dtype=torch.int32)

    expected = torch.zeros_like(q)
    for b, (history, new, targets) in enumerate(SEQUENCES):
        for row, j, h in itertools.product(range(new + targets), range(history + targets), range(HEADS)):
            if not sees(history - new + row, j, history, group, contexts):
                continue
            if j < history:
                key, value = cache[page_ids[offsets[b] + j // PAGE], :, j % PAGE, h]
            else:
                key, value = (packed[starts[b] + new + j - history, h] for packed in (k, v))
            x = 0.7 * float(q[starts[b] + row, h] @ key)
            expected[starts[b] + row, h] += x / (1 + math.exp(-x)) * value / 10

    got = hstu_paged_attention(
        q,
        k,
        v,
        torch.tensor(starts),
        cache,
        torch.tensor(offsets),
        page_ids,
        last_page_lens=torch.tensor([(history - 1) % PAGE + 1 for history, _, _ in SEQUENCES]),
        num_targets=torch.tensor([targets for _, _, targets in SEQUENCES]),
        alpha=0.7,
        scaling_seqlen=10,
        target_group_size=group,
        num_contexts=torch.full([len(SEQUENCES)], contexts) if contexts else None,
    )
    torch.testing.assert_close(got, expected)


def test_known_mask():
    mask = hstu_mask(queries=6, history=3, targets=3, target_group_size=2, contexts=1)
    rows = ["".join(str(int(seen)) for seen in row) for row in mask]
    assert rows == ["111000", "110000", "111000", "111100", "111110", "111001"]
