import os


def test_a_failure_that_nobody_read_fails_the_test(suite):
    suite.write(
        test_it="""
        from kit import *

        def test_dropped(test_runner):
            test_runner.run(Scale(3))

        def test_only_timed(test_runner):
            assert test_runner.run(Scale(3)).execution_time > 0

        def test_overwritten(test_runner):
            for factor in 3, 2:
                result = test_runner.run(Scale(factor))
            assert result.passed

        def test_truth(test_runner):
            assert test_runner.run(Scale(3))

        def test_then_skipped(test_runner):
            test_runner.run(Scale(3))
            pytest.skip("too late")

        @pytest.fixture
        def ran(test_runner):
            return test_runner.run(Scale(3))

        def test_from_a_fixture(ran):
            pass

        def test_ok_fixture_read(ran):
            assert not ran.passed

        def test_ok_expected(test_runner):
            assert test_runner.run(Scale(3)).findings

        def test_ok_dropped_pass(test_runner):
            test_runner.run(Scale())
        """
    )
    run = suite.run()
    assert len(run.outcomes) == 9
    assert all(outcome == ("passed" if "_ok_" in name else "failed") for name, outcome in run.outcomes.items())
    assert "never looked at its result" in run.out
    assert all("[mismatch]" in report.longreprtext for report in run.reports if report.failed)
    assert len(list(suite.path.glob(".pto-replay/*.safetensors"))) == 6


def test_warnings_are_listed_and_fail_when_strict(suite):
    suite.write(
        test_it="""
        from kit import *

        class Loose(Scale):
            CASES = [{"name": "one", "config": {"atol": 100.0}}]
        """
    )
    run = suite.run()
    assert run.ret == 0 and "[vacuous, warning]" in run.out
    assert suite.run("--strict-findings").outcomes == {"Loose::one": "failed"}


def test_hooks_follow_a_case_and_inputs_do_not_depend_on_order(suite):
    suite.write(
        conftest="""
        def pytest_harness_case(item, run):
            item.user_properties.append(run.inputs["x"].tolist())
        """,
        test_it="""
        from kit import *

        class S(Scale):
            CASES = [{"name": "a"}, {"name": "b"}]

        def test_draws(request):
            request.node.user_properties.append(torch.rand(2).tolist())
        """,
    )

    def drawn(*args):
        calls = [report for report in suite.run(*args).reports if report.when == "call"]
        return [[value for value in report.user_properties if isinstance(value, list)] for report in calls]

    a, b, own = drawn()
    assert a != b and drawn("-k", "test_draws or S and b") == [b, own]
    assert all(old != new for old, new in zip([a, b, own], drawn("--seed", 1), strict=True))


def test_under_xdist(suite):
    suite.write(
        test_it="""
        import os
        from kit import *

        class S(Scale):
            CASES = [{"name": "a"}, {"name": "b", "params": {"factor": 3}}, {"name": "c", "manual": True},
                     {"name": "d", "marks": pytest.mark.arch("a5")}]

        def test_share_of_the_cores():
            assert torch.get_num_threads() <= max(1, os.cpu_count() // 2)
        """
    )
    run = suite.run_process("-n2", env={name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"})
    assert "1 failed, 2 passed, 1 skipped" in run.out
    assert "pto-harness: engine embedded, platform a2a3sim" in run.out
    assert "pto-harness: 2 cases compared, 1 skipped, 1 deselected (engine native, platform cpu)" in run.out
    assert "pto-harness replay .pto-replay/S-b-" in run.out


def test_a_misspelt_marker_is_a_usage_error_under_xdist_too(project):
    project.write(test_it="import pytest\n@pytest.mark.runtime('host_graph')\ndef test_x(test_config): pass")
    run = project.run_process("-n1")
    assert run.ret == 4 and "did you mean 'host_build_graph'" in run.out and "INTERNALERROR" not in run.out


def write_another_pypto(project):
    (project.path / "pypto").mkdir()
    project.write(**{"pypto/__init__": "OWNER = 'another project'"})


def test_kernels_import_beside_the_other_pypto(project):
    write_another_pypto(project)
    project.write(
        test_it="""
        import pypto.language as pl
        from pypto.runtime import RunConfig
        import harness

        def test_it():
            assert pl.FP32 is harness.DataType.FP32 and RunConfig is harness.RunConfig
        """
    )
    assert "1 passed" in project.run_process().out


def test_another_project_notices_nothing(project):
    (project.path / "pytest.ini").write_text("[pytest]\ntestpaths = checks\nmarkers = manual: theirs\n")
    (project.path / "checks").mkdir()
    write_another_pypto(project)
    project.write(
        **{
            "checks/conftest": """
            import pytest

            def pytest_addoption(parser):
                parser.addoption("--device", default="phone")
                parser.addoption("--platform")

            @pytest.fixture
            def test_config():
                return "theirs"
            """,
            "checks/test_it": """
            import sys
            import pypto
            import pytest

            assert pypto.OWNER == "another project"

            @pytest.mark.manual
            @pytest.mark.platforms("linux")
            @pytest.mark.parametrize("platform", ["linux"])
            def test_it(request, test_config, platform):
                assert (request.config.option.device, request.config.option.platform) == ("phone", "ios")
                assert test_config == "theirs" and not {"torch", "numpy"} & set(sys.modules)
            """,
        }
    )
    run = project.run_process("--platform", "ios")
    assert run.ret == 0 and "1 passed" in run.out and "pto-harness:" not in run.out
