"""The rules that always hold, in the order of `harness/verdict/wide/__init__.py`."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from wide_kit import BF16, FP16, FP32, INT8, draw

from harness import TensorSpec, compare
from harness.core.finding import CaseError, Finding
from harness.verdict import check_logic, run_golden
from harness.verdict.replay import Replay
from harness.verdict.sizes import scale_of

X, W = draw(16, 64), draw(64, 64, seed=1) / 8
HALF = X.bfloat16()


def traced(function):
    like = torch.zeros(16, 64)
    specs = [TensorSpec("x", [16, 64], FP32), TensorSpec("y", [16, 64], FP32, is_output=True)]
    return run_golden(lambda t: t["y"].copy_(function(t["x"])), {"x": X, "y": like}, specs)


def gradient(function, x):
    leaf = x.clone().requires_grad_()
    return torch.autograd.grad(function(leaf).square().sum(), leaf)[0]


def written_through_a_view(x):
    y = x.clone()
    y.T[8:].mul_(0.3)
    return y


def in_inference_mode(x):
    with torch.inference_mode():
        return F.linear(x, W.to(x.dtype)).softmax(-1)


def by_its_schema_pure(x):
    mean, variance = x.new_zeros(64), x.new_ones(64)
    return F.batch_norm(x, mean, variance, training=True) + mean * variance


STEPS = [
    lambda x: x @ W.to(x.dtype),
    lambda x: x[torch.arange(16).flip(0)].roll(3, 1),
    lambda x: x * (torch.arange(64) % 4 / 2),
    lambda x: gradient(lambda x: F.layer_norm(x, [64]) * x.sigmoid(), x),
    lambda x: torch.vmap(lambda row: row.cumsum(0) / 8)(x),
    lambda x: torch.func.grad(lambda x: x.sin().sum())(x),
    lambda x: torch.view_as_real(torch.view_as_complex(x.contiguous().view(16, 32, 2)).conj() * 0.5j).flatten(1),
    lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, is_causal=True)[0, 0],
    lambda x: torch.add(x, x.T.contiguous().T, out=torch.empty(0, dtype=x.dtype)),
    lambda x: x.sort(0).values,
    written_through_a_view,
    in_inference_mode,
    by_its_schema_pure,
]


# 1. The golden runs once, and its trace gives what it gave.


@settings(max_examples=60)
@given(st.lists(st.sampled_from(STEPS), min_size=1, max_size=3))
def test_a_trace_gives_the_goldens_bits_and_its_wide_replay_what_fp64_gives(steps):
    def function(x):
        for step in steps:
            x = step(x).clone()
        return x

    reference = traced(function)
    assert torch.equal(Replay(reference.truth.trace).run()["y"], reference.expected["y"])
    torch.testing.assert_close(reference.truth.of("y"), function(X.double()), rtol=1e-9, atol=1e-9)
    assert torch.equal(X, draw(16, 64))


def test_a_golden_with_state_or_random_numbers_is_called_once_even_for_a_failure(trial):
    calls = []

    def golden(x):
        calls.append(1)
        return x * len(calls) + torch.randn_like(x) * 0

    assert trial("y[:] = pl.mul(x, 2.0)", golden, x=X).is_quiet  # The kit calls it first, for the shape.
    assert trial("y[:] = pl.mul(x, 5.0)", golden, x=X).fails("logic") and len(calls) == 4


def test_a_golden_that_torch_will_not_let_us_watch_is_judged_by_its_result(trial):
    def golden(x):
        return torch.sparse.mm(torch.eye(16).to_sparse(), x).exp()

    assert trial("y[:] = pl.exp(x)", golden, x=X).is_quiet
    assert trial("y[:] = pl.mul(pl.exp(x), 1.0001)", golden, x=X).fails("logic")


@pytest.mark.parametrize(
    "fill",
    [
        lambda buffer, x: buffer.zero_().add_(x.exp()),
        lambda buffer, x: torch.exp(x, out=buffer),
        lambda buffer, x: torch.stack([buffer[row].copy_(x[row].exp()) for row in range(16)]),
    ],
    ids=["cleared", "out", "row by row"],
)
def test_what_a_goldens_buffer_held_before_hides_nothing_once_it_is_overwritten(fill):
    buffer = W[:16].clone()
    lineage = traced(lambda x: fill(buffer, x)).truth.lineage("y")
    assert lineage.inputs == {"x"} and not lineage.hidden


def test_what_is_left_in_a_goldens_buffer_was_computed_beforehand():
    buffer = W[:16].clone()
    assert traced(lambda x: (buffer[:15].copy_(x[:15]), buffer)[1]).truth.lineage("y").is_precomputed


# 2. The real result is held to what the golden gave.


def test_a_write_that_the_trace_lacks_counts(trial):
    def golden(x):
        y = x * 3
        np.clip(y.numpy(), -6, 6, out=y.numpy())
        return y

    assert trial("y[:] = pl.maximum(pl.minimum(pl.mul(x, 3.0), 6.0), -6.0)", golden, x=X).is_quiet
    assert trial("y[:] = pl.mul(x, 3.0)", golden, x=X).fails()


@pytest.mark.parametrize(("factor", "passes"), [(1.0, True), (0.0, False), (1.1, False)])
def test_a_result_that_is_itself_a_rounding_error_is_held_to_the_goldens(trial, factor, passes):
    body = f'y[:] = pl.mul(pl.sub(x, pl.cast(pl.cast(x, pl.BF16, mode="rint"), pl.FP32)), {factor})'
    assert trial(body, lambda x: x - x.bfloat16().float(), x=X).result.passed == passes


# 3. An allowance is local.


@settings(max_examples=60)
@given(
    size=st.sampled_from([1e-3, 1.0, 3.0]),
    masks=st.lists(st.sampled_from([-1e4, -65504.0, -1e9, -1e30]), max_size=3),
    masked=st.integers(1, 18),
    massive=st.integers(0, 8),
    factor=st.sampled_from([100.0, 1e3, 1e5]),
)
def test_masks_and_massive_channels_do_not_set_the_scale(size, masks, masked, massive, factor):
    values = X.double() * size
    values[:, 64 - massive :] *= factor
    for index, mask in enumerate(masks):
        values[:, 2 + index * masked : 2 + (index + 1) * masked] += mask
    scale = scale_of(values, torch.ones(16, 64, dtype=torch.bool))
    assert (scale >= values.abs()).all() and scale[:, :2].median() < 3 * size


@pytest.mark.parametrize("style", ["traced", "computed beforehand"])
def test_a_narrow_tensor_explains_only_what_it_does_to_the_output(trial, style):
    def stepped(rate, result):
        body = f"new = pl.sub(x, pl.mul(pl.cast(g, pl.FP32), {rate}))\ny[:] = {result}"
        kept = X - 1e-4 * HALF.flip(0).float()
        golden = lambda x, g: x - 1e-4 * g.float() if style == "traced" else kept  # noqa: E731
        return trial(body, golden, x=X, g=HALF.flip(0))

    assert stepped(1e-4, "new").is_quiet
    assert stepped(2e-4, "new").fails("logic")
    assert stepped(1e-4, "pl.cast(pl.cast(new, pl.FP16), pl.FP32)").fails("a cast to FP16")


def test_a_narrow_mask_of_powers_of_two_explains_no_rounding(trial):
    body, mask = "y[:] = pl.mul({}, pl.cast(m, pl.FP32))", (HALF.flip(0) > 0).bfloat16() * 2
    assert trial(body.format("x"), lambda x, m: x * m, x=X, m=mask).is_quiet
    assert trial(body.format("pl.cast(pl.cast(x, pl.BF16), pl.FP32)"), lambda x, m: x * m, x=X, m=mask).fails("BF16")


# 4. A probe adds no more than the cap, and nothing if it fails.


@pytest.mark.parametrize("outcome", [1e30, math.nan, None])
def test_a_probe_that_goes_wrong_excuses_nothing(trial, monkeypatch, outcome):
    def probed(launch, *_):
        if outcome is None:
            raise CaseError([Finding("timeout.test", "error", "")])
        return type(launch.run())({"y": torch.full([16, 64], outcome, dtype=torch.float64)})

    monkeypatch.setattr("harness.engines.widened.WideLaunch.run_with_perturbed_inputs", probed)
    kept = (X.exp() * 0.3).bfloat16()
    body = "y[0:15, :] = pl.cast(pl.mul(pl.exp(x[0:15, :]), 0.3), pl.BF16)"
    assert trial(body, lambda x: kept, BF16, x=X).fails("logic")


# 5. A tie excuses only the elements that depend on it.


@pytest.mark.parametrize("through", ["BF16", "FP16"])
def test_whole_numbers_that_a_golden_casts_are_no_ties(trial, through):
    rough = f"pl.cast(pl.cast(pl.mul(x, 30.0), pl.{through}), pl.FP32)"
    body = f'y[:] = pl.cast(pl.cast(pl.cast({rough}, pl.INT32, mode="rint"), pl.FP16), pl.INT8)'
    assert trial(body, lambda x: (x * 30).round().to(torch.int8), INT8, x=X).fails(f"a cast to {through}")


def test_a_tie_elsewhere_in_the_golden_excuses_nothing(trial):
    body = 'y[:] = pl.add(pl.cast(pl.cast(pl.mul(pl.cast(n, pl.FP32), 1 / 41), pl.INT32, mode="floor"), pl.FP32), {})'
    n = torch.arange(1024, dtype=torch.int32).view(16, 64)
    golden = lambda n, x: n // 41 + (x * 3 > 0.5).float()  # noqa: E731
    assert trial(body.format("pl.cmp(pl.mul(x, 3.0), 0.5, cmp_type=4)"), golden, n=n, x=X).fails()


# 6. A tolerance never hides a fault of logic.

EXP = "y[:] = pl.cast(pl.mul(pl.exp(pl.cast(x, pl.FP32)), {}), pl.BF16)"


@pytest.mark.parametrize(("gain", "size"), list(itertools.product([1.0, 1.005, 1.05], [1.0, 1e-3])))
def test_a_fault_within_the_tolerance_is_a_warning_and_one_that_atol_hides_is_an_error(trial, gain, size):
    loose = {"rtol": 2e-2, "atol": 2e-2}
    done = trial(EXP.format(gain * size), lambda x: x.float().exp() * size, BF16, settings=loose, x=HALF)
    found = [each.severity for each in done.result.findings if each.code == "mismatch.logic"]
    assert found == {1.0: [], 1.005: ["warning"], 1.05: ["error"]}[gain]


def test_a_comparator_of_the_users_own_gets_a_warning(trial):
    def by(comparator, gain):
        return trial(EXP.format(gain), lambda x: x.float().exp(), BF16, comparator, x=HALF)

    assert by(compare.ulp(3), 1.0).is_quiet and by(compare.ulp(3), 1.005).warns("logic")
    assert by(lambda got, expected: torch.allclose(got, expected, rtol=0.04), 1.02).warns("logic")


@pytest.mark.parametrize(
    "lenient",
    [{"settings": {"atol": 1}}, {"compare": compare.ulp(1)}, {"compare": lambda a, b: (a - b).abs() <= 1}],
    ids=["atol", "ulp", "function"],
)
def test_integers_that_a_test_lets_through_are_told_of(trial, lenient):
    body = 'y[:] = pl.cast(pl.cast(pl.cast(pl.mul(x, 30.0), pl.INT32, mode="{}"), pl.FP16), pl.INT8)'
    done = [trial(body.format(mode), lambda x: (x * 30).round(), INT8, **lenient, x=X) for mode in ("rint", "floor")]
    assert done[0].is_quiet and done[1].warns("logic")


# A golden that cannot be widened.

SILU = "v = pl.cast(x, pl.FP32)\nr = pl.div(v, pl.add(pl.exp(pl.neg(v)), 1.0))\n"


@pytest.mark.parametrize("dtype", [FP16, BF16])
@pytest.mark.parametrize("golden", [lambda x: F.silu(x.float()), F.silu, lambda x: x / (1 + (-x).exp())])
def test_a_trend_shows_far_below_one_rounding_of_a_stored_result(trial, dtype, golden):
    x = draw(32, 128, dtype=dtype.torch_dtype)
    kept, ulp = golden(x).to(x.dtype), torch.finfo(x.dtype).eps

    def stored(result):
        return trial(f"{SILU}y[:] = pl.cast({result}, pl.{dtype})", lambda x: kept, dtype, x=x)

    assert stored("r").is_quiet
    assert stored(f"pl.mul(r, {1 + ulp / 4})").fails("too large")
    assert stored(f"pl.add(r, {ulp / 4})").fails("logic")


def test_a_gain_in_one_row_shows_beside_rows_that_were_rounded_once(trial):
    kept = F.silu(HALF)
    body = SILU + "y[:] = pl.cast(r, pl.BF16)\ny[3:4, :] = pl.cast(pl.mul(r[3:4, :], 1.004), pl.BF16)"
    assert trial(body, lambda x: kept, BF16, x=HALF).fails("in 1 of its 16 rows")


def test_an_expected_tensor_with_no_golden_gets_warnings(trial):
    def told(gain):
        run = trial(EXP.format(gain), lambda x: x.float().exp(), BF16, x=HALF).run
        found = check_logic(run.execution, run.tensors, run.inputs, {"y": HALF.exp().float()}).findings
        return [(each.code, each.severity, each.values["output"]) for each in found]

    assert told(1.0) == [] and told(1.002) == told(2.0) == [("mismatch.logic", "warning", "y")]


def test_a_rounded_number_in_the_golden_may_be_a_gain_of_one_rounding(trial):
    body = "y[:] = pl.cast(pl.mul(pl.cast(x, pl.FP32), {}), pl.BF16)"
    norm = HALF.double().norm().item()
    for factor, golden in ((0.3, lambda x: x * x.new_tensor(0.3)), (1 / norm, lambda x: x / x.norm().item())):
        assert trial(body.format(factor), golden, BF16, x=HALF).is_quiet
        assert trial(body.format(factor * 1.015), golden, BF16, x=HALF).fails("logic")


@pytest.mark.skipif(not hasattr(torch, "cond"), reason="this torch has no higher-order ops")
def test_a_golden_may_use_the_compiler_of_torch(trial):
    compiled = torch.compile(torch.exp, backend="eager")
    for golden in (lambda x: compiled(x), lambda x: torch.cond(x.sum() < 1e9, lambda x: x.exp(), lambda x: -x, (x,))):
        assert trial("y[:] = pl.exp(x)", golden, x=X).is_quiet
        assert trial("y[:] = pl.mul(pl.exp(x), 1.0001)", golden, x=X).fails("logic")
