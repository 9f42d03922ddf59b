"""One input for each kind of wrong verdict under default settings. Each test runs the sound twin first."""

import pypto.language as pl
import pytest
import torch
import torch.nn.functional as F
from case_kit import BF16, FP32, INT32, case, jit, output

from harness import RunConfig, TensorSpec
from harness.core import accepted


def case_of(program, specs, golden, **settings):
    return case(program, specs, golden, config=RunConfig(**settings))


def given(name, shape, dtype=FP32, init=torch.randn):
    return TensorSpec(name, shape, dtype, init_value=init)


def right(result):
    assert result.passed, f"A RIGHT KERNEL FAILS: {result.error}"


def wrong(result):
    assert not result.passed, f"A WRONG KERNEL IS GREEN: {result.findings} {result.notes}"
    assert not any(f.kind == "crash" for f in result.findings), result.error


def doubling(program, *more, golden=lambda t: t["y"].copy_(2 * t["x"])):
    return case_of(program, [given("x", [16, 64]), *more, output("y", [16, 64])], golden)


# 1. A golden that uses autograd


def silu_backward(last_row):
    @jit
    def backward(x: pl.Tensor, dy: pl.Tensor, dx: pl.Out[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP):
            s = pl.recip(pl.add(pl.exp(pl.neg(x)), 1.0))
            d = pl.mul(dy, pl.add(s, pl.mul(pl.mul(x, s), pl.add(pl.neg(s), 1.0))))
            dx[0:15, :] = d[0:15, :]
            dx[15:16, :] = pl.mul(d[15:16, :], last_row)
        return dx

    def golden(t):
        x = t["x"].clone().requires_grad_()
        (x * torch.sigmoid(x)).backward(t["dy"])
        t["dx"][:] = x.grad

    return case_of(backward, [given("x", [16, 64]), given("dy", [16, 64]), output("dx", [16, 64])], golden)


def test_autograd_golden_and_a_row_of_zeros(test_runner):
    right(test_runner.run(silu_backward(1.0)))
    wrong(test_runner.run(silu_backward(0.0)))


# 2. The usual top-k, once it has to run wide


def top_k(gain):
    @jit
    def best(x: pl.Tensor, values: pl.Out[pl.Tensor], places: pl.Out[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP):
            order = pl.arange(0, [1, 32], dtype=pl.UINT32)
            for r in pl.range(8):
                ranked = pl.sort32(x[r : r + 1, :], order)
                pairs = ranked[:, 0:32]
                top = pl.gather(pairs, mask_pattern=pl.tile.MaskPattern.P0101)
                values[r : r + 1, :] = pl.cast(pl.mul(top, gain), pl.BF16)
                places[r : r + 1, :] = pl.gather(pairs, mask_pattern=pl.tile.MaskPattern.P1010, output_dtype=pl.INT32)
        return values, places

    def golden(t):
        t["values"][:], t["places"][:] = t["x"].topk(16)

    return case_of(
        best, [given("x", [8, 32]), output("values", [8, 16], BF16), output("places", [8, 16], INT32)], golden
    )


def test_top_k_with_bf16_values(test_runner):
    right(test_runner.run(top_k(1.0)))
    wrong(test_runner.run(top_k(1.05)))


# 3. A BF16 tensor elsewhere in the case


def sgd(narrow):
    @jit
    def step(grad: pl.Tensor, master: pl.InOut[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP):
            new = pl.sub(master[0:16, 0:64], pl.mul(pl.cast(grad, pl.FP32), 1e-4))
            if narrow:
                new = pl.cast(pl.cast(new, pl.BF16), pl.FP32)
            master[:] = new
        return master

    specs = [given("grad", [16, 64], BF16), output("master", [16, 64], FP32, torch.randn)]
    return case_of(step, specs, lambda t: t["master"].sub_(t["grad"].float(), alpha=1e-4))


def test_fp32_master_weights_are_rounded_to_bf16(test_runner):
    """The rounding is more than ten times the update."""
    right(test_runner.run(sgd(False)))
    wrong(test_runner.run(sgd(True)))


# 4. Integers that differ are excused as ties


def slots(in_fp32):
    @jit
    def address(page: pl.Tensor, offset: pl.Tensor, slot: pl.Out[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP):
            if in_fp32:
                slot[:] = pl.cast(pl.add(pl.mul(pl.cast(page, pl.FP32), 128.0), pl.cast(offset, pl.FP32)), pl.INT32)
            else:
                slot[:] = pl.add(pl.mul(page, 128), offset)
        return slot

    def golden(t):
        t["slot"][:] = torch.from_numpy(t["page"].numpy() * 128 + t["offset"].numpy())

    page = given("page", [16, 64], INT32, lambda shape: torch.randint(1 << 20, 1 << 23, shape))
    offset = given("offset", [16, 64], INT32, lambda shape: torch.randint(128, shape))
    return case_of(address, [page, offset, output("slot", [16, 64], INT32)], golden)


def test_addresses_computed_in_fp32_against_a_numpy_golden(test_runner):
    """Nearly all are wrong. With the same golden in torch this fails."""
    right(test_runner.run(slots(False)))
    wrong(test_runner.run(slots(True)))


# 5. Large values in a row hide the others


def masked_scores(scale):
    @jit
    def scores(s: pl.Tensor, causal: pl.Tensor, padding: pl.Tensor, y: pl.Out[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP):
            y[:] = pl.col_expand_add(pl.add(pl.mul(s, scale), causal), padding)
        return y

    causal = given("causal", [16, 64], FP32, torch.full([16, 64], -1e30).triu(33))
    padding = given("padding", [1, 64], FP32, torch.where(torch.arange(64) >= 56, -1e30, 0.0)[None])
    specs = [given("s", [16, 64]), causal, padding, output("y", [16, 64])]
    return case_of(scores, specs, lambda t: t["y"].copy_(t["s"] / 8 + t["causal"] + t["padding"]))


def test_every_live_score_is_eight_times_too_large_beside_two_masks(test_runner):
    right(test_runner.run(masked_scores(0.125)))
    wrong(test_runner.run(masked_scores(1.0)))


# 6. The kernel is held to the golden's second run, and not to what the golden gave


def weight_gradient(times):
    @jit
    def backward(x: pl.Tensor, dy: pl.Tensor, dw: pl.Out[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP):
            dw[:] = pl.mul(pl.matmul(dy, x, a_trans=True, out_dtype=pl.FP32), times)
        return dw

    layer = torch.nn.Linear(64, 16, bias=False)

    def golden(t):
        layer(t["x"].float()).backward(t["dy"].float())
        t["dw"][:] = layer.weight.grad

    return case_of(backward, [given("x", [32, 64], BF16), given("dy", [32, 16], BF16), output("dw", [16, 64])], golden)


def test_gradient_is_counted_twice(test_runner):
    right(test_runner.run(weight_gradient(1.0)))
    wrong(test_runner.run(weight_gradient(2.0)))


# 7. The golden means something else in FP64, and the kernel has that other meaning


def rms_norm(eps):
    @jit
    def norm(x: pl.Tensor, y: pl.Out[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP):
            y[:] = pl.row_expand_mul(x, pl.rsqrt(pl.add(pl.mul(pl.row_sum(pl.mul(x, x)), 1 / 64), eps)))
        return y

    specs = [given("x", [16, 64], FP32, lambda shape: torch.randn(shape) * 3e-3), output("y", [16, 64])]
    return case_of(norm, specs, lambda t: t["y"].copy_(F.rms_norm(t["x"], [64])))


@pytest.mark.skipif(not hasattr(F, "rms_norm"), reason="this torch has no rms_norm")
def test_epsilon_is_missing_where_torch_takes_it_from_the_dtype(test_runner):
    """An FP32 output is 0.7% too large."""
    right(test_runner.run(rms_norm(2.0**-23)))
    wrong(test_runner.run(rms_norm(0.0)))


# 8. A cast that is the point of the kernel vanishes in the wide run


def fake_fp8(largest):
    @jit
    def quantise(x: pl.Tensor, y: pl.Out[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP):
            scale = pl.div(pl.row_max(pl.abs(x)), largest)
            q = pl.cast(pl.row_expand_div(x, scale), pl.FP8E4M3FN, mode="rint")
            y[:] = pl.row_expand_mul(pl.cast(q, pl.FP32), scale)
        return y

    def golden(t):
        scale = t["x"].abs().amax(1, keepdim=True) / 448
        t["y"][:] = (t["x"] / scale).to(torch.float8_e4m3fn).float() * scale

    return case_of(quantise, [given("x", [16, 64]), output("y", [16, 64])], golden, platform="a5sim")


def test_fp8_is_scaled_for_int8(test_runner):
    """Nearly every element of an FP32 output differs from the golden's, by 3.6% as a root mean square."""
    right(test_runner.run(fake_fp8(448.0)))
    wrong(test_runner.run(fake_fp8(127.0)))


# 9. The error bound is blunt where it stands in for the wide run


def attention(q, k, v):
    return (q.float() @ k.float().T / 8).softmax(-1) @ v.float()


ATTENTION = [
    given("q", [16, 64], BF16),
    given("k", [256, 64], BF16),
    given("v", [256, 64], BF16),
    output("y", [16, 64], BF16),
]


def attention_by_vmap(gain):
    @jit
    def attend(q: pl.Tensor, k: pl.Tensor, v: pl.Tensor, y: pl.Out[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP):
            s = pl.mul(pl.matmul(q, k, b_trans=True, out_dtype=pl.FP32), 0.125)
            e = pl.exp(pl.row_expand_sub(s, pl.row_max(s)))
            o = pl.matmul(pl.cast(e, pl.BF16), v, out_dtype=pl.FP32)
            y[:] = pl.cast(pl.mul(pl.row_expand_div(o, pl.row_sum(e)), gain), pl.BF16)
        return y

    return case_of(
        attend, ATTENTION, lambda t: t["y"].copy_(torch.vmap(lambda q: attention(q, t["k"], t["v"]))(t["q"]))
    )


def test_gain_of_one_percent_against_a_golden_with_vmap(test_runner):
    right(test_runner.run(attention_by_vmap(1.0)))
    wrong(test_runner.run(attention_by_vmap(1.01)))


# 10. The error bound does not know that pl.cast sends ties away from zero


def residual_add(gain):
    @jit
    def add(x: pl.Tensor, r: pl.Tensor, y: pl.Out[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP):
            y[:] = pl.cast(pl.mul(pl.add(pl.cast(x, pl.FP32), pl.cast(r, pl.FP32)), gain), pl.BF16)
        return y

    x, r = torch.randn(2, 32, 256, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = x + r
    specs = [given("x", [32, 256], BF16, x), given("r", [32, 256], BF16, r), output("y", [32, 256], BF16)]
    return case_of(add, specs, lambda t: t["y"].copy_(expected))


def test_residual_add_against_a_result_computed_beforehand(test_runner):
    """The same kernel passes when the golden computes the same values itself."""
    right(test_runner.run(residual_add(1.0)))
    wrong(test_runner.run(residual_add(1.01)))


# 11. The native engine


def native_log_sum_exp(columns):
    def kernel(x, y):
        y.copy_(x[:, :columns].float().logsumexp(1, keepdim=True))

    specs = [
        given("x", [16, 256], BF16, torch.randn(16, 256, generator=torch.Generator().manual_seed(1))),
        output("y", [16, 1]),
    ]
    return case_of(kernel, specs, lambda t: t["y"].copy_(t["x"].float().logsumexp(1, keepdim=True)), platform="cpu")


def test_native_kernel_drops_a_tail_from_an_fp32_result(test_runner):
    right(test_runner.run(native_log_sum_exp(256)))
    wrong(test_runner.run(native_log_sum_exp(252)))


# 12. The harness knows that the program cannot run on a card


def extra_blocks(guarded):
    @jit
    def launch(x: pl.Tensor, count: pl.Tensor, y: pl.Out[pl.Tensor]):
        spare = pl.create_tensor([16, 64], dtype=pl.FP32)
        with pl.at(level=pl.Level.CORE_GROUP):
            y[:] = pl.add(x, x)
        blocks = pl.cast(pl.read(count, [0]), pl.INDEX)
        if blocks >= guarded:
            for b in pl.spmd(blocks):
                spare[b : b + 1, :] = pl.mul(x[b : b + 1, :], 2.0)
        return y

    return doubling(launch, given("count", [1], INT32, [0]))


@pytest.mark.pypto_version("2026-08")  # The newer runtime skips a launch of no blocks.
def test_launch_of_zero_blocks_that_the_runtime_refuses(test_runner):
    right(test_runner.run(extra_blocks(guarded=1)))
    wrong(test_runner.run(extra_blocks(guarded=0)))


# 13. The harness knows that a card gives other values


def scaled_by_an_argument(factor):
    @pl.program
    class Scale:
        @pl.function(type=pl.FunctionType.InCore)
        def scale(
            self, x: pl.Tensor[[16, 64], pl.FP32], by: pl.Scalar[pl.FP32], y: pl.Out[pl.Tensor[[16, 64], pl.FP32]]
        ):
            pl.store(pl.mul(pl.load(x, [0, 0], [16, 64]), by), [0, 0], y)

        @pl.function(type=pl.FunctionType.Orchestration)
        def main(self, x: pl.Tensor[[16, 64], pl.FP32], y: pl.Out[pl.Tensor[[16, 64], pl.FP32]]):
            self.scale(x, factor, y)

    return doubling(Scale, golden=lambda t: t["y"].copy_(t["x"] * factor))


def test_constant_argument_becomes_zero_on_a_card(test_runner):
    right(test_runner.run(scaled_by_an_argument(0.25)))
    wrong(test_runner.run(scaled_by_an_argument(1e-7)))


# 14. The harness has seen the wrong result, outside what it compares


def two_results(factor, compared):
    @jit
    def both(x: pl.Tensor, z: pl.Out[pl.Tensor], y: pl.Out[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP):
            y[:] = pl.add(x, x)
            z[:] = pl.mul(x, factor)
        return z, y

    def golden(t):
        t["y"][:], t["z"][:] = 2 * t["x"], 3 * t["x"]

    return doubling(both, TensorSpec("z", [16, 64], FP32, is_output=compared), golden=golden)


def test_second_result_is_wrong_and_its_spec_lacks_is_output(test_runner):
    right(test_runner.run(two_results(3.0, compared=True)))
    wrong(test_runner.run(two_results(-1.0, compared=False)))


# 15. Fractions for an integer tensor become zeros


def plus_offsets(weight, init):
    @jit
    def add(x: pl.Tensor, offset: pl.Tensor, y: pl.Out[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP):
            y[:] = pl.add(x, pl.mul(pl.cast(offset, pl.FP32), weight))
        return y

    return doubling(add, given("offset", [16, 64], INT32, init), golden=lambda t: t["y"].copy_(t["x"] + t["offset"]))


def test_kernel_ignores_an_integer_input_that_was_drawn_as_fractions(test_runner):
    """The spec should be refused, as a bare `torch.rand` is."""
    right(test_runner.run(plus_offsets(1.0, lambda shape: torch.randint(8, shape))))
    wrong(test_runner.run(plus_offsets(0.0, lambda shape: torch.rand(shape))))


# 16. A parameter that is written is declared an input. On PyPTO's own simulator, both give wrong values


def written_input(compared):
    @jit
    def twice(x: pl.Tensor, z: pl.Tensor, y: pl.Out[pl.Tensor]):
        with pl.at(level=pl.Level.CORE_GROUP) as _task:
            z[:] = pl.add(x, x)
        with pl.at(level=pl.Level.CORE_GROUP):
            y[:] = pl.add(x, x)
        return y

    def golden(t):
        t["y"][:] = 2 * t["x"]
        if compared:
            t["z"][:] = 2 * t["x"]

    return doubling(twice, TensorSpec("z", [16, 64], FP32, is_output=compared), golden=golden)


def test_a_result_is_not_copied_back(test_runner):
    right(test_runner.run(written_input(compared=False)))
    wrong(test_runner.run(written_input(compared=True)))


def read_and_then_written():
    @jit
    def update(x: pl.Tensor, y: pl.Tensor):
        total = pl.create_tensor([16, 64], dtype=pl.FP32)
        with pl.at(level=pl.Level.CORE_GROUP):
            total[:] = pl.add(x, y)
        with pl.at(level=pl.Level.CORE_GROUP):
            y[:] = pl.add(total, total)
        return y

    specs = [given("x", [16, 64]), output("y", [16, 64], FP32, torch.randn)]
    return case_of(update, specs, lambda t: t["y"].copy_(2 * (t["x"] + t["y"])))


# 18. What is certain can be accepted, and the result is then compared


@pytest.mark.parametrize(
    "make",
    [
        lambda: extra_blocks(guarded=0),
        lambda: scaled_by_an_argument(1e-7),
        lambda: two_results(-1.0, compared=False),
        lambda: plus_offsets(0.0, lambda shape: torch.rand(shape)),
        lambda: written_input(compared=True),
        read_and_then_written,
    ],
    ids=["no blocks", "constant of zero", "uncompared result", "fraction", "not copied back", "not copied in"],
)
@pytest.mark.pypto_version("2026-08")  # The newer runtime skips a launch of no blocks.
def test_an_accepted_error_goes_on_and_is_compared(test_runner, tmp_path, make):
    (error,) = (each for each in test_runner.run(make()).findings if each.severity == "error")
    listing = tmp_path / "pto-accepted.toml"
    entry = f"rule = {error.code!r}\nfile = {error.file!r}\nline = {error.line}\nreason = 'known'"
    listing.write_text(f"version = 1\n[[accept]]\n{entry}\n")
    with accepted.using(accepted.read_listing(listing)):
        right(test_runner.run(make()))
        other = make()
        other.golden = lambda t: t["y"].copy_(t["x"] + 7)
        assert any(each.kind == "mismatch" for each in test_runner.run(other).findings)
