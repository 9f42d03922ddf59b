"""The goldens of the decoder layers against loops over scalars."""

import cmath
import math

import pytest
import torch

from golden import layers


def draw(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).bfloat16() for shape in shapes]


def check(got, expected):
    """FP32's tolerance, which arithmetic in the inputs' BF16 would miss."""
    torch.testing.assert_close(got, torch.tensor(expected), rtol=1e-5, atol=1e-6)


def dot(left, right):
    return sum(a * b for a, b in zip(left, right, strict=True))


def test_rms_norm():
    x, gain = draw((3, 7), (7,))
    expected = [
        [value * g / math.sqrt(dot(row, row) / 7 + 0.5) for value, g in zip(row, gain.tolist(), strict=True)]
        for row in x.tolist()
    ]
    check(layers.rms_norm(x, gain, 0.5), expected)


def test_rope_is_a_rotation_of_complex_numbers():
    (x,), positions = draw((2, 3, 8)), [5, 2]
    got = layers.rope(x, torch.tensor(positions, dtype=torch.int32), *layers.rope_tables(6, 8, base=100))
    for token, position in enumerate(positions):
        for head, row in enumerate(x[token].tolist()):
            turned = [complex(row[i], row[i + 4]) * cmath.exp(1j * position * 100 ** (-i / 4)) for i in range(4)]
            check(got[token, head], [z.real for z in turned] + [z.imag for z in turned])


def test_matmul_and_swiglu():
    x, gate, up = draw((3, 5), (5, 4), (5, 4))
    gates, ups = ([[dot(row, column) for column in w.T.tolist()] for row in x.tolist()] for w in (gate, up))
    check(layers.matmul(x, gate), gates)
    expected = [[gates[i][j] / (1 + math.exp(-gates[i][j])) * ups[i][j] for j in range(4)] for i in range(3)]
    check(layers.swiglu(x, gate, up), expected)


@pytest.mark.parametrize("mean", [0, 200])
def test_softmax(mean):
    x = draw((3, 5))[0] + mean
    check(layers.softmax(x), [[math.exp(value) / sum(map(math.exp, row)) for value in row] for row in x.tolist()])
