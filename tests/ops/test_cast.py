import numpy as np
import pytest
import torch
from drawing import known
from familykit import SEEDS, corners
from hypothesis import given, settings
from hypothesis import strategies as st
from opkit import In, covers, quick, run

from harness import DataType
from harness.card.values import NUMPY
from harness.ops.cast import INSTRUCTIONS, MODES, chain, conversion, definition

SHAPE = (4, 64)
IN_EVERY_INSTRUCTION = ["rint", "round", "floor", "ceil", "trunc"]  # test_instruction_set.py has the others.
SCALES = (-140, -28, -12, -1, 0, 7)
PAIRS = {(a, b): arch for arch, table in INSTRUCTIONS.items() for a, to in table.items() for b in to.split()}
PAIRS = {pair: arch for pair, arch in PAIRS.items() if "FP4" not in pair}
ROUNDED = [pair for pair in PAIRS if DataType[pair[0]].is_float() or DataType[pair[1]].is_float()]


def neighbours(x, dtype):
    """The values of `dtype` on either side of x, and whether the lower has an even last bit."""
    if not dtype.is_floating_point:
        return x.floor(), x.ceil(), x.floor() % 2 == 0
    if dtype is torch.float32:
        near = x.float()
        low = torch.where(near > x, near.nextafter(torch.tensor(-torch.inf)), near)
        high = torch.where(near < x, near.nextafter(torch.tensor(torch.inf)), near)
        return low.double(), high.double(), low.view(torch.int32) % 2 == 0
    bits = torch.arange(2 ** (8 * dtype.itemsize)).to({1: torch.int8, 2: torch.int16}[dtype.itemsize])
    every = bits.view(dtype).double()
    values, order = every[every.isfinite()].sort()
    below = torch.searchsorted(values, x, right=True) - 1
    return values[below], values[torch.searchsorted(values, x)], bits[every.isfinite()][order][below] % 2 == 0


def rounded(x, low, high, low_is_even, mode):
    tie, nearer_low = x - low == high - x, x - low < high - x
    take_low = {
        "rint": nearer_low | (tie & low_is_even),
        "round": nearer_low | (tie & (x < 0)),
        "floor": x == x,
        "ceil": x != x,
        "trunc": x > 0,
        "odd": ~low_is_even,
    }
    return torch.where(take_low[mode], low, high)


def inputs(source, target, seed):
    """Values of many magnitudes that both dtypes reach. Every other one is a tie, where the source can hold that."""
    limits = [(torch.finfo if t.is_float() else torch.iinfo)(t.torch_dtype) for t in (source, target)]
    top = min(2.0**40, *(limit.max for limit in limits)) * 0.8
    generator = torch.Generator().manual_seed(seed)
    size, sign = torch.rand((2, *SHAPE), generator=generator, dtype=torch.float64)
    least = torch.tensor(2.0**-26 if source.is_float() and target.is_float() else 0.25)
    x = (
        least
        * (top / least) ** size
        * (1 if min(limit.min for limit in limits) * max(limit.min for limit in limits) == 0 else (sign - 0.5).sign())
    )
    low, high, _ = neighbours(x, target.torch_dtype)
    x[:, ::2] = ((low + high) / 2)[:, ::2]
    return x.to(source.torch_dtype)


@covers("pl.cast")
@pytest.mark.parametrize(("source", "target"), ROUNDED)
@settings(quick, max_examples=3)
@given(seed=SEEDS, level=st.sampled_from(["tile", "tensor"]), defined=corners(SHAPE))
def test_each_instruction_in_every_mode(source, target, seed, level, defined):
    a = In(inputs(DataType[source], DataType[target], seed), defined=defined)
    modes = IN_EVERY_INSTRUCTION + ["odd"] * ((source, target) == ("FP32", "FP16"))
    modes = ["rint"] if (source, target) == ("INT32", "FP16") or target.startswith("FP8") else modes
    calls = ", ".join(f"pl.cast(a, pl.{target}, mode={mode!r})" for mode in modes)
    got, x, dtype = (
        run(calls, level=level, arch=PAIRS[source, target], a=a),
        a.data.double(),
        DataType[target].torch_dtype,
    )
    around = neighbours(x, dtype)
    for position, mode in enumerate(modes):
        got.equals(rounded(x, *around, mode).to(dtype), known(a), position)


@pytest.mark.parametrize(("source", "target"), [pair for pair in PAIRS if pair not in ROUNDED])
@pytest.mark.parametrize("version", ["2026-08", "2026-11"])
def test_integers_kept_their_low_bits_and_now_saturate(source, target, version):
    def span(dtype):
        return range(
            -(2 ** (dtype.get_bit() - 1)) if dtype.is_signed_int() else 0,
            2 ** (dtype.get_bit() - dtype.is_signed_int()),
        )

    given, wanted = span(DataType[source]), span(DataType[target])
    x = torch.tensor([[given[0], given[-1], *(n for n in (-129, -1, 0, 100, 300, 40000, 70000) if n in given)] * 32])[
        :, :32
    ]
    expected = x if version == "2026-08" else x.clamp(wanted[0], wanted[-1])
    got = run(
        f"pl.cast(a, pl.{target})",
        arch=PAIRS[source, target],
        version=version,
        a=In(x.to(DataType[source].torch_dtype), dtype=source),
    )
    got.equals(expected.to(DataType[target].torch_dtype))


def cast(values, source, call, arch="a2a3"):
    a = torch.tensor([values * 32], dtype=source)[:, :32]
    return run(f"pl.cast(a, {call})", arch=arch, a=a).value[0, : len(values)].tolist()


def test_the_default_mode_and_the_codes():
    halves = [0.5, 1.5, 2.5, -0.5, -2.5]
    assert cast(halves, torch.float32, "pl.INT32") == cast(halves, torch.float32, "pl.INT32, 2") == [1, 2, 3, -1, -3]
    assert cast(halves, torch.float32, "pl.INT32, 1") == [0, 2, 2, 0, -2]


def test_what_does_not_fit():
    assert cast([3e9, -3e9, torch.nan], torch.float32, "pl.INT32") == [2**31 - 1, -(2**31), 0]
    assert cast([300.0], torch.float16, "pl.INT8, saturation_mode='off'") == [44]
    assert cast([300.0, -1e9], torch.float32, "pl.INT8") == [127, -128]
    assert cast([1e6], torch.float32, "pl.FP16") == [torch.inf]
    assert cast([1e6, -1e6], torch.float32, "pl.FP16, mode='floor'") == [65504, -torch.inf]


def test_a_chain_rounds_at_each_step():
    assert cast([2.4999], torch.float32, "pl.INT8") == [3]  # FP16 holds it as 2.5.


@pytest.mark.parametrize(
    ("arch", "steps"),
    [
        ("a2a3", "BF16 FP32 FP16 INT8"),
        ("a2a3", "INT64 FP32 INT16"),
        ("a2a3", "INT32 FP16"),
        ("a5", "INT32 FP32 FP16"),
        ("a5", "BF16 FP16 INT8"),
        ("a5", "INT16 UINT32 UINT16"),
        ("a5", "FP8E5M2 FP32 INT32 UINT16"),
    ],
)
def test_chains_are_the_compilers(arch, steps):
    path = [DataType[name] for name in steps.split()]
    assert chain(arch, path[0], path[-1]) == path


@pytest.mark.parametrize(
    ("dtype", "call", "kind", "words"),
    [
        (torch.int8, "pl.FP32", "dtype", "One cast takes it to FP16"),
        (torch.float32, "pl.FP32", "dtype", "to itself"),
        (torch.float32, "pl.FP16, mode='rnit'", "syntax", "rint"),
    ],
)
def test_what_the_compiler_refuses(dtype, call, kind, words):
    got = run(f"pl.cast(a, {call})", a=torch.ones(1, 32, dtype=dtype))
    assert got.kinds == {kind} and words in got.text


@pytest.mark.parametrize("mode", IN_EVERY_INSTRUCTION)
def test_fp4_there_and_back(mode):
    sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
    values, x = torch.cat([-sizes[1:].flip(0), sizes]), torch.arange(-32, 32, dtype=torch.float64).view(1, 64) / 8
    below = torch.searchsorted(values, x, right=True) - 1
    expected = rounded(x, values[below], values[torch.searchsorted(values, x)], below % 2 == 1, mode)
    got = run(f"pl.cast(pl.cast(a, pl.FP4, mode={mode!r}), pl.BF16)", arch="a5", version="2026-08", a=x.bfloat16())
    got.equals(expected.bfloat16())


@pytest.mark.parametrize(("source", "target"), [pair for pair in PAIRS if DataType[pair[0]].get_bit() > 16])
def test_the_quick_casts_give_what_is_defined(source, target):
    """Rows of one magnitude each, as one value that a quick cast cannot take sends its whole tile the slow way."""
    source, target, rng = DataType[source], DataType[target], np.random.default_rng(0)
    rows = [np.ldexp(rng.integers(-(1 << bits), 1 << bits, 32), scale) for bits in (4, 12, 24) for scale in SCALES]
    edges = [0, -0.0, 0.5 - 2**-25, 464, 65520, 2**15, 2**24 + 1, 2**31, 2**31 - 128, 3.4e38, np.inf, np.nan]
    with np.errstate(all="ignore"):
        for row in [*rows, *(np.array([sign * edge]) for edge in edges for sign in (1, -1))]:
            data = row.astype(NUMPY[source])
            for mode in MODES:
                quick, defined = (way(source, target, mode)(data) for way in (conversion, definition))
                assert quick.dtype == defined.dtype
                assert quick.tobytes() == defined.tobytes() or np.isnan([*quick, *defined]).all(), (mode, data)


@pytest.mark.parametrize(
    ("target", "mode", "value", "expected"),
    [("FP8E4M3FN", "round", 17.0, 16), ("FP8E4M3FN", "trunc", 17.9, 18), ("FP8E5M2", "round", 9.0, 8)],
)
def test_fp8_sends_ties_to_even_in_every_mode(target, mode, value, expected):
    got = run(f"pl.cast(pl.cast(a, pl.{target}, mode={mode!r}), pl.FP32)", arch="a5", a=torch.full((1, 32), value))
    assert got.value[0, 0] == expected


@pytest.mark.parametrize(("source", "target"), [pair for pair in ROUNDED if DataType[pair[1]].is_int()])
@settings(quick, max_examples=4)
@given(seed=SEEDS, mode=st.sampled_from(IN_EVERY_INSTRUCTION), power=st.integers(3, 70))
def test_saturation_rounds_and_then_clamps(source, target, seed, mode, power):
    source, target = DataType[source], DataType[target]
    limit = torch.finfo(source.torch_dtype).max
    x = (torch.randn(64, generator=torch.Generator().manual_seed(seed)) * 2.0**power).clamp(-limit, limit)
    x = x.to(source.torch_dtype).double()
    info = np.iinfo(NUMPY[target])
    whole = rounded(x, *neighbours(x, torch.int64), mode).tolist()
    got = conversion(source, target, mode, saturates=True)(x.numpy().astype(NUMPY[source]))
    assert got.tolist() == [min(max(int(each), info.min), info.max) for each in whole]
