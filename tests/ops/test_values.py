"""The forms of a tile that save work, against the plain arrays that they stand for."""

import copy

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.card.products import multiply_integers
from harness.card.values import Partial, corner, embed, paste, track

SHAPE = (4, 6)
EXTENTS = st.tuples(st.integers(0, 4), st.integers(0, 6))


@settings(max_examples=60)
@given(EXTENTS, st.booleans(), st.booleans(), st.integers(0, 99))
def test_origins_that_are_stored_once_for_an_axis(valid, rows_alike, columns_alike, seed):
    stored = 1 if rows_alike else valid[0], 1 if columns_alike else valid[1]
    undef = np.broadcast_to(np.random.default_rng(seed).integers(0, 3, stored, np.int32), valid)
    expected = np.full(SHAPE, 9)
    expected[corner(valid)] = undef
    tile = track(embed(np.ones(valid), undef, SHAPE, 9))
    assert tile.valid == valid
    assert np.array_equal(tile.undef, expected)


@settings(max_examples=30)
@given(st.integers(0, 9999))
def test_a_patch_changes_no_earlier_tile_whenever_each_is_looked_at(seed):
    rng, blank = np.random.default_rng(seed), (np.zeros(SHAPE), np.full(SHAPE, 7, np.int32))
    tiles = [(Partial(blank[0], SHAPE, blank[1]), *blank)]
    for step in range(1, 12):
        under, data, undef = tiles[rng.choice([-1, -1, rng.integers(len(tiles))])]
        (row, column), origin = rng.integers(0, 3, 2).tolist(), rng.integers(2)
        data, undef = data.copy(), undef.copy()
        data[row : row + 2, column : column + 4], undef[row : row + 2, column : column + 4] = step, origin
        tiles.append((paste(under, SHAPE, embed(np.full((2, 4), step), origin, (2, 4), 0), (row, column)), data, undef))
        for tile, data, undef in [tiles[each] for each in rng.integers(0, step + 1, 12 if step == 11 else step % 2)]:
            assert np.array_equal(tile.data, data) and np.array_equal(tile.undef, undef)


def test_a_tile_of_many_patches_can_be_copied():
    tile = np.zeros(wide := (4, 2048))
    for step in range(2000):
        tile = paste(tile, wide, np.full((1, 6), step), (step % 4, 0))
    assert copy.deepcopy(tile).data[:, 0].tolist() == [1996, 1997, 1998, 1999]


def test_a_deep_integer_product_is_exact():
    a, b = np.full((2, 5001), -127, np.int8), np.full((8, 5001), 127, np.int8).T
    assert np.array_equal(multiply_integers(a, b), a.astype(np.int32) @ b.astype(np.int32))
