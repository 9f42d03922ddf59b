"""Jit functions and compiled programs, called on torch tensors."""

import ctypes
import traceback

import pytest
import torch

from harness import standin
from harness.core.config import RunConfig, session_config, using_config
from harness.core.finding import CaseError
from harness.core.source import is_ours

standin.install()

import pypto.language as pl  # noqa: E402
from pypto import ir, passes, runtime  # noqa: E402
from pypto.backend import BackendType  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error")
ROWS = pl.dynamic("ROWS")
X = torch.arange(256.0).reshape(16, 16)
FULL = pl.Tensor[[16, 16], pl.FP32]


@pl.jit
def scale(x: pl.Tensor, out: pl.Out[pl.Tensor], by: pl.Scalar[pl.FP32] = 2.0):
    with pl.at(level=pl.Level.CORE_GROUP):
        out[:] = pl.mul(x, by)
    return out


@pl.jit
def shaped(x: FULL, by: pl.Scalar[pl.FP32], out: pl.Out[FULL]):
    with pl.at(level=pl.Level.CORE_GROUP):
        out[:] = pl.mul(x, by)
    return out


@pl.jit
def copy_rows(x: pl.Tensor, out: pl.Out[pl.Tensor], count: pl.Scalar[pl.INDEX]):
    with pl.at(level=pl.Level.CORE_GROUP):
        for row in pl.range(count):
            pl.store(pl.load(x, [row, 0], [1, 16]), [row, 0], out)
    return out


@pl.jit
def annotated_rows(x: pl.Tensor[[ROWS, 16], pl.FP32], out: pl.Out[pl.Tensor[[ROWS, 16], pl.FP32]]):
    for row in pl.spmd(pl.tensor.dim(x, 0)):
        pl.store(pl.load(x, [row, 0], [1, 16]), [row, 0], out)
    return out


@pl.jit.inline
def bound_rows(x: pl.Tensor, out: pl.Out[pl.Tensor]):
    x.bind_dynamic(0, ROWS)
    out.bind_dynamic(0, ROWS)
    for row in pl.spmd(pl.tensor.dim(x, 0)):
        pl.store(pl.load(x, [row, 0], [1, 16]), [row, 0], out)
    return out


@pl.jit
def calls_bound_rows(a: pl.Tensor, b: pl.Out[pl.Tensor]):
    return bound_rows(a, out=b)


@pl.program
class SumAndDifference:
    @pl.function
    def main(self, a: FULL, total: pl.Out[FULL], b: FULL, difference: pl.Out[FULL]) -> tuple[FULL, FULL]:
        with pl.at(level=pl.Level.CORE_GROUP):
            total[:] = pl.add(a, b)
            difference[:] = pl.sub(a, b)
        return total, difference


@pl.program
class Filled:
    @pl.function
    def main(self, out: pl.Out[FULL]) -> FULL:
        ones = pl.create_tensor([16, 16], pl.FP32, init_value=1)
        with pl.at(level=pl.Level.CORE_GROUP):
            out[:] = pl.add(ones, ones)
        return out


@pytest.fixture(autouse=True)
def _default_settings():
    scale._cache.clear()
    with using_config(RunConfig(engine="embedded", pypto_version=session_config().pypto_version)):
        yield


def kinds(raised):
    return [finding.kind for finding in raised.value.findings]


def test_a_call_writes_in_place_with_defaults_and_keywords():
    x, out = X.clone().requires_grad_(), torch.zeros(16, 16)
    assert scale(x, out) is None
    assert torch.equal(out, 2 * X) and torch.equal(x, X)
    scale(by=ctypes.c_float(3), out=out, x=x)
    assert torch.equal(out, 3 * X)


def test_autograd_knows_that_a_call_has_written_its_output():
    out = torch.ones(16, 16)
    loss = (X.clone().requires_grad_() * out).sum()
    scale(X, out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_call_writes_a_part_of_a_tensor_that_was_made_for_inference():
    with torch.inference_mode():
        out = torch.zeros(48, 16)
    scale(X, out[16:32])
    assert torch.equal(out, torch.cat([0 * X, 2 * X, 0 * X]))


@pytest.mark.pypto_version("2026-08")
def test_the_cache_has_an_entry_for_each_shape_dtype_scalar_and_platform():
    calls = [(X, {}), (X + 1, {}), (X[:8], {}), (X.half(), {}), (X, {"by": -0.0}), (X, {"by": 0.0})]
    sizes = []
    for x, options in [
        *calls,
        (X, {"config": RunConfig(platform="a5sim")}),
        (X, {"config": RunConfig(case_timeout=9)}),
    ]:
        scale(x, out := torch.empty_like(x), **options)
        assert torch.equal(out, x * options.get("by", 2))
        sizes.append(len(scale._cache))
    assert sizes == [1, 1, 2, 3, 4, 5, 6, 6]
    assert scale.compile(X, X) is next(iter(scale._cache.values()))


@pytest.mark.parametrize("kernel", [annotated_rows, calls_bound_rows])
def test_one_compile_serves_every_extent_of_a_dynamic_axis(kernel):
    for rows in (3, 16):
        kernel(X[:rows], out := torch.empty(rows, 16))
        assert torch.equal(out, X[:rows])
    assert len(kernel._cache) == 1
    with pytest.raises(ValueError, match="dynamic shape"):
        next(iter(kernel._cache.values()))(X)


@pytest.mark.pypto_version("2026-08")
def test_a_runtime_scalar_is_free_and_a_specialised_one_is_not():
    free, fixed = shaped.compile(by=pl.RUNTIME), shaped.compile(by=2.0)
    assert torch.equal(free(X, 3.0), 3 * X) and torch.equal(free(X, 5), 5 * X) and torch.equal(fixed(X, 2), 2 * X)
    with pytest.raises(CaseError, match=r"compiled for by=2\.0"):
        fixed(X, 3.0)


def test_lower_checks_and_keeps_nothing():
    lowered = scale.lower(X, X)
    assert len(lowered.functions) == 2 and "scale" in lowered.functions and not scale._cache
    with pytest.raises(CaseError) as raised:
        scale.lower(X.bfloat16(), X.bfloat16())
    assert "dtype" in kinds(raised)


@pytest.mark.pypto_version("2026-08")
def test_what_lower_gives_compiles_and_runs_as_it_was_specialised():
    lowered, out = scale.lower(X, X, 3.0), torch.zeros_like(X)
    assert torch.equal(ir.compile(lowered)(X, 3.0), 3 * X)
    runtime.run(lowered, X, out, 3.0)
    assert torch.equal(out, 3 * X)
    with pytest.raises(CaseError, match=r"compiled for by=3\.0"):
        ir.compile(lowered)(X, 2.0)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: scale(X), TypeError, "missing a required argument: 'out'"),
        (lambda: scale(X, 1.0), TypeError, "'out' is a pl.Tensor"),
        (lambda: scale(X.numpy(), X), TypeError, "ndarray"),
        (lambda: scale(X, X, pl.RUNTIME), TypeError, "needs a value"),
        (lambda: scale(X, X, config={}), TypeError, "RunConfig"),
        (lambda: scale(X.cfloat(), X), TypeError, "no kernel dtype"),
        (lambda: scale(X.T, X.clone()), ValueError, "not contiguous"),
        (lambda: scale(X.to("meta"), X), ValueError, "CPU tensor"),
        (lambda: scale.compile(), TypeError, "sample tensors"),
        (lambda: shaped.compile(), TypeError, "'by' a value"),
        (lambda: shaped.compile(by=1.0)(X), TypeError, "takes 3 arguments, or 2"),
        (lambda: shaped(X[:8], 1.0, X.clone()), CaseError, r"compiled for its argument, a Tensor\[\[8, 16\]"),
        (lambda: scale.compile(X, X)(X.half(), 2.0), CaseError, r"\[signature\]"),
        (lambda: scale(X, X, config=RunConfig(platform="cuda")), CaseError, r"\[unsupported\]"),
        (lambda: ir.compile(print), TypeError, "only a @pl.program"),
    ],
)
@pytest.mark.pypto_version("2026-08")
def test_a_wrong_call_says_what_is_wrong(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_an_error_raises_at_the_kernels_line_and_changes_nothing():
    out = torch.ones(16, 16)
    with pytest.raises(CaseError, match=r"pl\.load\(x, \[row, 0\]") as raised:
        copy_rows(X, out, 17)
    assert kinds(raised) == ["out-of-bounds"] and out.eq(1).all()
    ours = [frame for frame, _ in traceback.walk_tb(raised.tb) if is_ours(frame.f_code.co_filename)]
    assert len(ours) == 1 and ours[0].f_locals["__tracebackhide__"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int32])
def test_what_nothing_wrote_comes_back_poisoned(dtype):
    x, out = X.to(dtype), torch.zeros(16, 16, dtype=dtype)
    with pytest.warns(UserWarning, match=r"nothing stored 64 of the 256 elements of 'out': \[12:16, 0:16\]") as caught:
        copy_rows(x, out, 12)
    assert torch.equal(out[:12], x[:12]) and caught[0].filename == __file__
    assert out[12:].isnan().all() if dtype.is_floating_point else out[12:].view(torch.uint8).eq(0xA5).all()
    with using_config(RunConfig(strict_findings=True)):
        copy_rows(x, out, 16)
        with pytest.raises(CaseError, match="unwritten, warning"):
            copy_rows(x, out, 12)


def test_a_compiled_program_runs_in_place_or_returns_its_outputs():
    compiled = ir.compile(SumAndDifference, memory_planner=passes.MemoryPlanner.PTOAS, skip_ptoas=True)
    assert (compiled.param_names, compiled.output_indices) == (["a", "total", "b", "difference"], [1, 3])
    total, difference = compiled(X, X.flip(0))
    assert torch.equal(total, X + X.flip(0)) and torch.equal(difference, X - X.flip(0))
    assert compiled(X, total, X, difference) is None
    assert torch.equal(total, 2 * X) and not difference.any()


@pytest.mark.pypto_version("2026-08")
def test_run_launches_unless_it_is_told_only_to_compile():
    out = torch.zeros(16, 16)
    assert isinstance(runtime.run(Filled, out, config=RunConfig(codegen_only=True)), ir.CompiledProgram)
    assert not out.any()
    runtime.run(Filled, out)
    assert out.eq(2).all()


@pytest.mark.pypto_version("2026-08")
def test_calls_follow_the_platform_of_the_session_unless_they_name_one():
    x, compiled = X.bfloat16(), ir.compile(Filled, backend_type=BackendType.Ascend950)
    assert compiled.platform == "a5sim"
    with using_config(RunConfig(platform="a5sim")):
        scale(x, out := torch.empty_like(x), config=RunConfig())  # Only a5 multiplies BF16.
        assert torch.equal(out, 2 * x)
        with pytest.raises(CaseError, match="dtype"):
            scale(x, out, config=RunConfig(platform="a2a3sim"))


def test_a_card_is_simulated_only_on_request():
    scale(X, X.clone(), config=RunConfig(platform="a2a3"))
    with using_config(RunConfig()), pytest.raises(CaseError, match="--engine embedded"):
        scale(X, X.clone(), config=RunConfig(platform="a2a3"))


@pytest.mark.pypto_version("2026-08")
def test_calls_follow_the_runtime_and_the_timeout():
    compiled, whole_graph = ir.compile(Filled), passes.RuntimeKind.HOST_BUILD_GRAPH
    assert compiled().eq(2).all()
    with using_config(RunConfig(runtime="host_build_graph")), pytest.raises(CaseError, match="cannot fill"):
        compiled()
    with passes.PassContext([], runtime=whole_graph):
        in_context = ir.compile(Filled)
    for each in (in_context, ir.compile(Filled, runtime=whole_graph)):
        with pytest.raises(CaseError, match="cannot fill"):
            each()
    with using_config(RunConfig(case_timeout=1e-9)), pytest.raises(CaseError, match="timeout"):
        copy_rows(X, X.clone(), 16)


@pytest.mark.pypto_version("2026-08")
def test_as_python_gives_text_that_runs_without_its_surroundings():
    def make(rows, factor):
        @pl.inline
        def scaled(tile):
            return pl.mul(tile, factor)

        @pl.program
        class Made:
            @pl.function(type=pl.FunctionType.InCore)
            def main(self, x: pl.Tensor[[ROWS, 16], pl.FP32], out: pl.Out[pl.Tensor[[rows, 16], pl.FP32]]):
                return pl.store(scaled(pl.load(x, [0, 0], [rows, 16])), [0, 0], out)

        return Made

    assert torch.equal(ir.compile(pl.parse(make(8, -1.5).as_python()))(X), -1.5 * X[:8])
    assert "lang.mul(tile, -1.5)" in make(8, -1.5).as_python("lang")
    with pytest.raises(CaseError, match="as_python"):
        make(8, object()).as_python()
    assert torch.equal(ir.compile(pl.parse(Filled.as_python()))(), torch.full((16, 16), 2.0))


def test_a_scalar_that_does_not_fit_its_parameter_is_refused():
    @pl.jit
    def times(x: pl.Tensor, y: pl.Out[pl.Tensor], n: pl.Scalar[pl.INT32]):
        with pl.at(level=pl.Level.CORE_GROUP):
            y[:] = pl.mul(x, pl.cast(pl.cast(n, pl.INT32), pl.FP32))

    for value in 2.7, 2**32 + 2:
        with pytest.raises(CaseError, match="the parameter 'n' is INT32, which holds"):
            times(X, X.clone(), value)


@pl.jit
def adds_onto_out(x: pl.Tensor[[16, 32], pl.FP32], y: pl.Out[pl.Tensor[[16, 32], pl.FP32]]):
    for _ in pl.spmd(2):
        y = pl.assemble(y, pl.mul(x, 1.0), [0, 0], atomic=pl.AtomicType.Add)
    return y


def test_an_output_that_the_call_allocates_and_the_kernel_reads_is_an_error(recwarn):
    x, y = torch.randn(16, 32), torch.zeros(16, 32)
    compiled = adds_onto_out.compile(x, y)
    compiled(x, y)
    assert not recwarn
    with pytest.raises(CaseError, match=r"depends on what the pl\.Out tensor 'y' held"):
        compiled(x)


@pl.jit
def one_large_then_two_small(a: pl.Tensor, b: pl.Tensor, y: pl.Out[pl.Tensor], z: pl.Out[pl.Tensor]):
    with pl.at(level=pl.Level.CORE_GROUP):
        pl.store(pl.load(a, [0, 0], [140, 256]), [0, 0], y)
        pl.store(pl.add(pl.load(a, [0, 0], [50, 256]), pl.load(b, [0, 0], [50, 256])), [0, 0], z)
    return y, z


def test_a_call_is_checked_for_the_memory_planner_of_its_config():
    tensors = [torch.ones(rows, 256) for rows in (140, 50, 140, 50)]
    with pytest.raises(CaseError, match="the default memory planner never divides a buffer"):
        one_large_then_two_small(*tensors)
    one_large_then_two_small(*tensors, config=RunConfig(memory_planner=passes.MemoryPlanner.PTOAS))
    assert tensors[-1].eq(2).all()


def test_a_compile_is_checked_for_the_memory_planner_that_it_is_given():
    @pl.program
    class Divides:
        @pl.function
        def main(
            self,
            a: pl.Tensor[[140, 256], pl.FP32],
            y: pl.Out[pl.Tensor[[140, 256], pl.FP32]],
            z: pl.Out[pl.Tensor[[50, 256], pl.FP32]],
        ):
            with pl.at(level=pl.Level.CORE_GROUP):
                pl.store(pl.load(a, [0, 0], [140, 256]), [0, 0], y)
                pl.store(pl.add(pl.load(a, [0, 0], [50, 256]), pl.load(a, [10, 0], [50, 256])), [0, 0], z)
            return y, z

    with pytest.raises(CaseError, match="the default memory planner never divides a buffer"):
        ir.compile(Divides)
    ir.compile(Divides, memory_planner=passes.MemoryPlanner.PTOAS)
    with passes.PassContext([], memory_planner=passes.MemoryPlanner.PTOAS):
        ir.compile(Divides)
