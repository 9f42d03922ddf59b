import pytest
import torch
from familykit import ARCHS, SHAPES, corners, dtypes_of
from hypothesis import example, given
from hypothesis import strategies as st
from opkit import Global, covers, quick, run

from harness import DataType

WORDS = st.sampled_from([0, 1, -1, -3, 0x1234567, 2**31 - 1])


@covers("pl.arange")
@quick
@given(st.data(), st.sampled_from(["pl.arange", "pl.tile.ci"]), st.integers(100, 999), st.integers(1, 4), st.booleans())
def test_a_sequence(data, op, start, blocks, down):
    dtype, count = data.draw(dtypes_of("pl.arange", "a2a3")), 16 * blocks
    expected = torch.arange(start, start - count, -1) if down else torch.arange(start, start + count)
    got = run(f"{op}({start}, [1, {count}], pl.{dtype}, descending={down})", unused=torch.ones(1, 8))
    got.equals(expected[None].to(DataType[dtype].torch_dtype))


@covers("pl.tri")
@quick
@given(st.data(), ARCHS, SHAPES, st.integers(-6, 40), st.booleans())
def test_a_triangle(data, arch, shape, diagonal, upper):
    dtype, valid = data.draw(dtypes_of("pl.tri", arch)), data.draw(corners(shape))
    text = f"pl.tri(pl.read(d, [0, 0]), {list(shape)}, {list(valid)}, pl.{dtype}, upper={upper})"
    got = run(text, d=torch.full((1, 8), diagonal, dtype=torch.int32), arch=arch)
    got.equals(
        (torch.triu if upper else torch.tril)(torch.ones(shape), diagonal).to(DataType[dtype].torch_dtype), valid
    )


def philox(key, counter, rounds):
    """One 128-bit counter at a time, in Python's integers."""
    state, key = [counter >> 32 * n & 2**32 - 1 for n in range(4)], [word % 2**32 for word in key]
    for _ in range(rounds):
        (high0, low0), (high1, low1) = divmod(0xD2511F53 * state[0], 2**32), divmod(0xCD9E8D57 * state[2], 2**32)
        state = [high1 ^ state[1] ^ key[0], low1, high0 ^ state[3] ^ key[1], low0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return state


@covers("tile.random")
@quick
@given(
    st.tuples(*[WORDS] * 6), st.sampled_from([(1, 8), (3, 64), (2, 80), (2, 256), (2, 301)]), st.sampled_from([7, 10])
)
@example((1, 2, -3, -1, -1, 5), (2, 301), 10)
def test_random_bits_are_philox(seeds, valid, rounds):
    counter, expected = sum(word % 2**32 << 32 * n for n, word in enumerate(seeds[2:])), torch.zeros(3, 512).long()
    for row in range(valid[0]):
        for start in range(0, valid[1], 256):
            expected[row, start : start + 256] = torch.tensor(
                [philox(seeds[:2], counter + n, rounds) for n in range(64)]
            ).flatten()
            counter += 64 if start + 256 < valid[1] else valid[1] % 64 or 64
    text = f"pl.tile.random({', '.join(map(str, seeds))}, [3, 512], {list(valid)}, pl.INT32, {rounds})"
    run(text, unused=torch.ones(1, 8), arch="a5").equals(expected.int(), valid)


@pytest.mark.parametrize(
    ("rest", "known"),
    [
        ("", [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (", pl.INT32, 7", [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]),
    ],
)
def test_the_published_answers_for_a_key_and_a_counter_of_zero(rest, known):
    got = run(f"pl.random(0, 0, 0, 0, 0, 0, [1, 8]{rest})", unused=torch.ones(1, 8), arch="a5")
    assert [word % 2**32 for word in got.value[0, :4].tolist()] == known


def test_an_undefined_start_gives_an_undefined_sequence():
    got = run("pl.tile.ci(pl.read(y, [0]), [1, 8])", y=Global(torch.zeros(8, dtype=torch.int32), "Out"))
    assert got.undefined.all()


@pytest.mark.parametrize(
    ("text", "arch", "kind", "words"),
    [
        ("pl.tile.ci(0, [2, 8])", "a2a3", "syntax", "one row"),
        ("pl.tile.ci(0, [1, 8], pl.FP32)", "a2a3", "dtype", "FP32"),
        ("pl.tri(0, [2, 8], [3, 8])", "a2a3", "syntax", "does not fit"),
        ("pl.random(0, 0, 0, 0, 0, 0, [1, 8])", "a2a3", "unsupported", "only a5"),
        ("pl.random(0, 0, 0, 0, 0, 0, [1, 8], rounds=8)", "a5", "syntax", "7 or 10"),
        ("pl.random(0, 0, 0, 0, 0, 0, [1, 8], valid_shape=[1, 4])", "a5", "syntax", "for a tile only"),
    ],
)
def test_refusals(text, arch, kind, words):
    got = run(text, unused=torch.ones(1, 8), arch=arch)
    assert got.kinds == {kind}
    assert words in got.text
