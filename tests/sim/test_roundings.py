"""A rounding that only an output sees must not widen the bound of what was computed before it."""

import pytest
from simkit import simulate

HALF = "pl.Tensor[[16, 32], pl.FP16]"
SIGNATURE = f"x: T, y: pl.InOut[{HALF}], z: pl.InOut[T]"


def last_for(body):
    return [set(r.last_for) for r in simulate(SIGNATURE, body).clean().compiled.roundings if not r.arithmetic]


def test_casts_that_each_fill_a_part_of_an_output_are_all_last():
    assert last_for("""
        with AT):
            y[:, 0:16] = pl.cast(x[:, 16:32], pl.FP16)
            y[:, 16:32] = pl.cast(x[:, 0:16], pl.FP16)
    """) == [{"y"}, {"y"}]


@pytest.mark.parametrize(
    "rest",
    [
        "y[:] = half; z[:] = pl.cast(half, pl.FP32)",
        "y[:] = pl.add(half, half)",
        "y = pl.assemble(y, half, [0, 0], atomic=pl.AtomicType.Add)",
        "y[:] = half\n        with AT):\n            z[:] = pl.cast(y, pl.FP32)",
    ],
    ids=["widened again", "computed with", "added atomically", "read by a later task"],
)
def test_a_cast_that_is_put_to_another_use_is_not_last(rest):
    assert last_for(f"""
        with AT):
            half = pl.cast(x, pl.FP16)
            {rest}
    """) == [set()]
