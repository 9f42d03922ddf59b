import pytest

from harness import engines
from harness.devices import discovery


def marked(**markers):
    tests = [
        f"@pytest.mark.{mark}\ndef test_{name}(test_runner):\n    assert test_runner.run(Scale())\n"
        for name, mark in markers.items()
    ]
    return "\n".join(["from kit import *", *tests])


def test_skips_say_why_and_platforms_deselects(suite):
    markers = {
        "a5": 'arch("a5")',
        "gpu": 'arch("sm80")',
        "graph": 'runtime("host_build_graph")',
        "op": 'requires_op("absent::op")',
        "add": 'requires_op("aten::add")',
        "card": 'platforms("a2a3")',
        "manual": "manual",
    }
    suite.write(test_it=marked(**markers))
    run = suite.run("-rs", "--strict-markers", "--runtime", "tensormap_and_ringbuffer")
    assert "needs architecture a5" in run.out and "needs architecture sm80" in run.out
    assert "needs the runtime host_build_graph" in run.out and "absent::op is not defined" in run.out
    assert "pto-harness: 1 case compared, 4 skipped, 2 deselected" in run.out


def test_markers_choose_the_platform_and_the_runtime(suite):
    suite.write(test_it=marked(a='arch("a5")', b='platforms(["a5sim"])', c='runtime("host_build_graph")'))
    assert suite.run("--platform", "a2a3sim,a5sim").ret == 0
    assert [(config.platform, config.runtime[:4]) for config in suite.configs] == [
        ("a5sim", "tens"),
        ("a5sim", "tens"),
        ("a2a3sim", "host"),
        ("a5sim", "host"),
    ]


def test_markers_that_a_conftest_adds_count(suite):
    suite.write(
        test_it=marked(a="slow", b="slow"),
        conftest="def pytest_collection_modifyitems(items):\n    items[0].add_marker('manual')",
    )
    assert suite.run().outcomes == {"test_b": "passed"}


def test_a_platform_parameter_selects_and_direct_calls_see_the_tests_settings(suite):
    suite.write(
        test_it="""
        import pytest
        from harness.core.config import resolve_config, session_config
        from harness.core.harness import PLATFORMS

        @pytest.mark.runtime("host_build_graph")
        @pytest.mark.parametrize("platform", PLATFORMS)
        def test_it(platform, test_config, device_ids, request):
            for config in session_config(), resolve_config(test_config):
                assert (config.platform, config.runtime, config.seed) == (platform, "host_build_graph", 5)
            assert (device_ids, test_config.device_id) == ([1, 3, 4], 1)
            assert request.config.getoption("--platform") == "a2a3,a5"
        """
    )
    run = suite.run("--platform", "a2a3,a5", "--engine", "embedded", "--seed", 5, "--device", "1,3-4")
    assert run.outcomes == {"test_it[a2a3]": "passed", "test_it[a5]": "passed"}
    assert "pto-harness: engine embedded, platform a2a3 (simulated); engine embedded, platform a5" in run.out


@pytest.mark.parametrize(
    ("asked", "expected"),
    [("a2a3sim", ["a2a3sim", "cpu"]), ("cpu", ["cpu"]), ("a2a3", ["a2a3"]), ("cpu,a5", ["a5", "cpu"])],
)
def test_each_kind_of_program_runs_where_it_can_and_otherwise_skips(suite, asked, expected):
    suite.write(
        test_it="""
        from kit import *

        class Tile(Scale):
            CASES = [{"name": "one"}]

        class Native(Tile):
            is_pypto = False
        """
    )
    run = suite.run("-rs", "--platform", asked, "--engine", "embedded")
    assert run.ret == 0 and [config.platform for config in suite.configs] == expected
    assert (f"not on {asked}: see --platform" in run.out) == (len(expected) == 1)


@pytest.mark.parametrize(
    ("mark", "args", "message"),
    [
        ("slow", ["--platform", "a2a3sim,a5smi"], "did you mean 'a5sim'"),
        ("slow", ["--engine", "embeded"], "did you mean 'embedded'"),
        ("slow", ["--runtime", "host_graph"], "did you mean 'host_build_graph'"),
        ("slow", ["--manual", "includ"], "did you mean 'include'"),
        ("slow", ["--device", "3-1"], "3-1"),
        ("slow", ["--case-timeout", "-1"], "case_timeout must be"),
        ("slow", ["--platform", "a2a3"], "is a card"),
        ("slow", ["--engine", "pypto"], "`pypto.language` is not importable"),
        ('arch("a55")', [], "test_it.py::test_x: unknown architecture 'a55'; did you mean 'a5'"),
        ('platforms("a5smi")', [], "did you mean 'a5sim'"),
        ('runtime("host_graph")', [], "did you mean 'host_build_graph'"),
        ("runtime", [], "write the marker as runtime(*names)"),
        ('requires_op("ns.op")', [], "namespace::op"),
    ],
)
def test_usage_errors(suite, monkeypatch, mark, args, message):
    monkeypatch.setattr(engines, "uses_standin", lambda requested: True)
    suite.write(test_it=marked(x=mark))
    run = suite.run(*args)
    assert run.ret == pytest.ExitCode.USAGE_ERROR and not run.outcomes
    assert message in run.out


def test_an_absent_card_is_an_error_even_if_every_test_would_skip(suite, monkeypatch):
    def none_found(platform, ids=None):
        raise discovery.DeviceError("no card here")

    monkeypatch.setattr(discovery, "find_devices", none_found)
    suite.write(test_it=marked(x='arch("sm80")'))
    run = suite.run("--platform", "cuda")
    assert run.ret == pytest.ExitCode.USAGE_ERROR and "no card here" in run.out


def test_min_compared_counts_comparisons(suite):
    suite.write(test_it=marked(a="slow", b='arch("a5")'))
    assert suite.run("--min-compared", 1).ret == 0
    for args in [2], [1, "--codegen-only"], [1, "-k", "nothing"]:
        run = suite.run("--min-compared", *args)
        assert run.ret == pytest.ExitCode.TESTS_FAILED and "ERROR: --min-compared is" in run.out


def test_upstreams_flags_reach_the_engine_and_idle_ones_are_named(suite):
    suite.write(test_it=marked(a="slow"))
    run = suite.run("--engine=embedded", "--memory-planner=dsa-rp", "--save-kernels", "--enable-chip-swimlane")
    (config,) = suite.configs
    assert (config.memory_planner.name, config.save_kernels, config.enable_chip_swimlane) == ("DSA_RP", True, 4)
    assert "without effect: --save-kernels, --enable-chip-swimlane" in run.out
