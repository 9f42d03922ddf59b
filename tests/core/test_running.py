import json
import linecache

import pytest
import torch

from harness import DataType, Finding, PTOTestCase, RunConfig, ScalarSpec, TensorSpec, TestRunner, engines, st
from harness.core.config import using_config
from harness.core.platforms import BackendType

pytestmark = pytest.mark.usefixtures("plain_engines")


def double(x, y):
    y.copy_(2 * x)


def tile_double(x, y):
    double(x, y)


tile_double.is_pypto = True


class Double(PTOTestCase):
    program = staticmethod(double)

    def define_tensors(self):
        return [TensorSpec("x", [4], DataType.FP32, torch.randn), TensorSpec("y", [4], DataType.FP32, is_output=True)]

    def get_program(self):
        return self.program

    def compute_expected(self, tensors, params=None):
        tensors["y"][:] = 2 * tensors["x"]


class TileDouble(Double):
    program = staticmethod(tile_double)


def variant(**members):
    return type("Variant", (Double,), members)()


def test_a_pass():
    run = TestRunner().run_case(Double())
    result = run.result
    assert result and result.passed and (result.test_name, result.error, result.findings) == ("Double", None, [])
    assert [phase for phase in result.timings if phase != "tolerance"] == [
        "compile",
        "inputs",
        "golden",
        "execute",
        "compare",
    ]
    assert result.execution_time >= sum(result.timings.values())
    record = json.loads(json.dumps(run.record(), allow_nan=False))
    assert (record["kernel"], record["engine"], record["platform"], record["compared"]) == (
        "double",
        "native",
        "cpu",
        4,
    )


def test_a_failure_is_false_and_prints_its_seed():
    result = TestRunner(RunConfig(seed=41)).run(variant(program=staticmethod(lambda x, y: y.copy_(x))))
    assert not result
    assert "[mismatch]" in result.error and "--seed 41" in result.error


def test_a_subclass_may_skip_our_constructor_and_the_params_argument():
    case = variant(__init__=lambda self: None, compute_expected=lambda self, t: t["y"].copy_(2 * t["x"]))
    assert TestRunner().run(case).passed


def test_params_and_scalars_arrive():
    class Scale(Double):
        program = staticmethod(lambda x, y, factor: y.copy_(factor * x))

        def define_scalars(self):
            return [ScalarSpec("factor", self.params["factor"], "float")]

        def compute_expected(self, tensors, params=None):
            tensors["y"] = params["factor"] * tensors["x"]

    assert TestRunner().run(Scale(params={"factor": 4.0})).passed


def test_inputs_follow_the_seed_even_when_define_tensors_draws_them():
    def drawn(seed):
        def define_tensors(self):
            return [TensorSpec("x", [4], DataType.FP32, torch.randn(4)), Double.define_tensors(self)[1]]

        return TestRunner(RunConfig(seed=seed)).run_case(variant(define_tensors=define_tensors)).inputs["x"]

    assert drawn(1).equal(drawn(1)) and not drawn(1).equal(drawn(2))


def test_a_run_leaves_the_generator_as_it_was():
    state = torch.get_rng_state()
    TestRunner().run(Double())
    assert torch.get_rng_state().equal(state)


def twice(self):
    return [
        TensorSpec("x", [4], DataType.FP32),
        TensorSpec("x", [4], DataType.FP32, is_output=True),
    ]


@pytest.mark.parametrize(
    ("members", "kind", "message", "source"),
    [
        ({"define_tensors": twice}, "signature", "same name", "is_output=True"),
        ({"define_tensors": lambda self: [TensorSpec("x", [-1], DataType.FP32)]}, "signature", "shape", "[-1]"),
        ({"define_tensors": lambda self: [TensorSpec("x", [1], "fp32")]}, "signature", "a DataType", '"fp32"'),
        ({"define_tensors": lambda self: None}, "signature", "must return a list of TensorSpec", "None"),
        ({"define_tensors": lambda self: self.rows}, "signature", "AttributeError", "self.rows"),
        ({"define_scalars": lambda self: [ScalarSpec("n", 1, "int23")]}, "signature", "'int32'", "int23"),
        ({"get_program": lambda self: 1 / 0}, "syntax", "ZeroDivisionError", "1 / 0"),
        ({"get_program": lambda self: None}, "signature", "not NoneType", "get_program"),
        ({"get_program": lambda self: Double}, "signature", "without @pl.program", "get_program"),
        ({"get_platform": lambda self: "a5smi"}, "signature", "did you mean 'a5sim'", "def "),
        ({"get_platform": lambda self: "a5sim"}, "unsupported", "a native callable runs on cpu", "def "),
        ({"compute_expected": lambda self, t: t["z"]}, "golden", "KeyError", 't["z"]'),
    ],
)
def test_bad_input_is_a_finding_on_the_users_line(members, kind, message, source):
    result = TestRunner().run(variant(**members))
    (finding,) = result.findings
    assert not result.passed and "Traceback" not in result.error
    assert (finding.kind, finding.file) == (kind, __file__)
    assert message in finding.message
    assert source in linecache.getline(finding.file, finding.line)


def test_a_class_in_place_of_a_case():
    assert "not the class Double" in TestRunner().run(Double).error


def test_a_setting_spoiled_after_construction():
    case = Double()
    case.config.ring_heap = 5
    assert "ring_heap must be" in TestRunner().run(case).error


def test_an_engine_that_breaks_fails_the_case(monkeypatch):
    monkeypatch.setattr(engines, "load", lambda name: {}[name])
    result = TestRunner().run(Double())
    assert not result.passed and [finding.kind for finding in result.findings] == ["crash"]


def test_warnings_fail_only_when_strict(monkeypatch):
    engine = engines.load("native")
    engine.findings = [Finding("ring", "warning", "nearly full")]
    monkeypatch.setattr(engines, "load", lambda name: engine)
    assert TestRunner().run(Double()).passed
    assert "nearly full" in TestRunner(RunConfig(strict_findings=True)).run(Double()).error


def test_codegen_only_stops_after_the_compile():
    run = TestRunner(RunConfig(codegen_only=True)).run_case(variant(compute_expected=lambda self, t: 1 / 0))
    assert run.result.passed and list(run.result.timings) == ["compile"] and run.record()["compared"] == 0


@pytest.mark.parametrize(
    ("session", "arguments", "expected"),
    [
        ("a5sim", {}, "a5sim"),
        ("a5sim", {"config": RunConfig(rtol=0.1)}, "a5sim"),
        ("a5sim", {"config": RunConfig(platform="a2a3sim")}, "a2a3sim"),
        ("a2a3sim", {"platform": "a5sim", "config": RunConfig(platform="a2a3sim")}, "a5sim"),
        ("a2a3sim", {"backend_type": BackendType.Ascend950}, "a5sim"),
        ("a5sim", {"backend_type": BackendType.Ascend910B}, "a5sim"),
    ],
)
def test_which_platform_wins(plain_engines, session, arguments, expected):
    with using_config(RunConfig(platform=session, engine="embedded")):
        assert TestRunner().run(TileDouble(**arguments)).passed
    assert [config.platform for config in plain_engines] == [expected]


def test_a_card_is_never_replaced_by_the_simulator(monkeypatch):
    monkeypatch.setattr(engines, "uses_standin", lambda requested: True)
    result = TestRunner().run(TileDouble(platform="a2a3"))
    assert [finding.kind for finding in result.findings] == ["device"] and "--engine embedded" in result.error
    assert TestRunner(RunConfig(engine="embedded")).run(TileDouble(platform="a2a3")).passed


def test_upstreams_paths_give_the_same_objects():
    import harness
    from harness import core
    from harness.core import harness as upstream
    from harness.core import test_runner

    for name in ["PTOTestCase", "TensorSpec", "ScalarSpec", "DataType", "RunConfig", "RunResult", "TestRunner"]:
        assert getattr(harness, name) is getattr(core, name) is getattr(upstream, name)
    assert test_runner.TestRunner is TestRunner and upstream.TestConfig is RunConfig


def test_a_wrapped_case_keeps_its_choice_of_buffer_ir():
    case = st.from_legacy(variant(get_enable_buffer_ir=lambda self: True))
    assert TestRunner().run_case(case).config.enable_buffer_ir is True
