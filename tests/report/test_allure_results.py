import json
import re
import typing
from pathlib import Path

import pytest
from report_kit import CASES, attachments, junit_cases, labels, properties, results

from harness.core.finding import Kind
from harness.plugin import summary
from harness.report.allure import write_categories, write_environment
from harness.report.facts import CATEGORIES

TESTS = """
    import allure
    from harness.core.finding import CaseError, Finding

    def card_fault(x, y):
        findings = [Finding("mismatch", "error", "garbage"), Finding("device", "error", "error 507018 \\x1b\\ud800")]
        raise CaseError(findings, "ascend:3")

    def test_right(test_runner):
        assert test_runner.run(Double())

    def test_wrong(test_runner):
        assert test_runner.run(Double(spoil_a_row)).passed

    def test_card_fault(test_runner):
        assert test_runner.run(Double(card_fault)).passed

    @allure.feature("mine")
    def test_expects_a_failure(test_runner):
        assert test_runner.run(Double())
        assert not test_runner.run(Double(spoil_a_row))

    @pytest.mark.arch("a5")
    def test_skipped(test_runner):
        pass

    @pytest.mark.parametrize("a, b", [(1, 28), (12, 8), (object(), lambda: 0)], ids=["x", "y", "z"])
    def test_parameters(test_runner, a, b):
        pass
"""


@pytest.fixture
def ran(project, plain_engines):
    project.write(test_it=CASES + TESTS)
    project.run("--alluredir=res", "--junitxml=junit.xml", "--seed=7")
    return results("res")


def categories_of(result):
    rules = json.loads(Path("res/categories.json").read_text())
    return [rule["name"] for rule in rules if re.fullmatch(rule["messageRegex"], result["statusDetails"]["message"])]


def test_every_kind_of_finding_has_a_category():
    assert set(CATEGORIES) == set(typing.get_args(Kind))


def test_a_pass_has_its_phases_and_labels(ran):
    result = ran["test_right"]
    steps = [step["name"] for step in result["steps"] if step["name"] != "tolerance"]
    assert steps == ["compile", "inputs", "golden", "execute", "compare"]
    assert {step["status"] for step in result["steps"]} == {"passed"}
    assert result["start"] <= result["steps"][0]["start"] <= result["steps"][-1]["stop"] <= result["stop"] + 1
    wanted = {"kernel": "double", "engine": "native", "platform": "cpu", "device": "this process"}
    assert labels(result).items() >= wanted.items()
    assert properties(junit_cases("junit.xml")["test_right"]).items() >= (wanted | {"seed": "7"}).items()
    assert {"platform=cpu", "device=ascend\\u003a3; this process", "seed=7"} <= set(
        Path("res/environment.properties").read_text().splitlines()
    )

    planned = {"engine": "embedded", "platform": "a2a3sim", "runtime": "tensormap_and_ringbuffer"}
    assert ran["test_skipped"]["status"] == "skipped"
    assert labels(ran["test_skipped"]).items() >= planned.items()


def test_a_failure_has_its_findings_heat_map_and_replay(ran):
    result = ran["test_wrong"]
    assert result["status"] == "failed"
    assert [step["name"] for step in result["steps"] if step["status"] != "passed"] == ["compare"]
    assert categories_of(result) == ["Kernel: mismatch with the golden"]
    assert re.search(r"at .*test_it.py:\d+\n    \S", result["statusDetails"]["message"])
    attached = attachments("res", result)
    assert attached["heat map of y"].startswith(b"\x89PNG")
    assert b"[mismatch]" in attached["findings"]
    assert Path(attached["replay"].decode().removeprefix("pto-harness replay ")).is_file()
    told = properties(junit_cases("junit.xml")["test_wrong"])
    assert told["replay"] == attached["replay"].decode()
    assert told["finding"].startswith("[mismatch]")
    assert told["category"] == "Kernel: mismatch with the golden"


def test_a_device_fault_is_no_kernel_bug(ran):
    result = ran["test_card_fault"]
    assert (result["status"], categories_of(result)) == ("broken", ["Device fault"])
    assert labels(result)["device"] == "ascend:3"
    assert {step["name"]: step["status"] for step in result["steps"]}["execute"] == "broken"


def test_several_cases_are_a_step_each(ran):
    result = ran["test_expects_a_failure"]
    assert result["status"] == "passed"
    assert [(step["name"], step["status"]) for step in result["steps"]] == [("Double", "passed"), ("Double", "failed")]
    assert [label["value"] for label in result["labels"] if label["name"] == "feature"] == ["mine"]


def test_history_ids_follow_the_test_and_its_platform_alone(ran, project):
    def ids(*options):
        project.run("--alluredir=again", "--clean-alluredir", *options)
        return {name: result["historyId"] for name, result in results("again").items()}

    first = {name: result["historyId"] for name, result in ran.items()}
    assert len(set(first.values())) == len(first) == 8
    assert ids("--seed=8") == first
    assert not set(ids("--platform=a5sim").values()) & set(first.values())
    # Allure itself hashes the parameters that are not excluded.
    assert all(parameter["excluded"] for result in ran.values() for parameter in result["parameters"])


def test_a_test_that_kills_its_worker_has_one_result_and_costs_no_other(project):
    project.write(
        test_it="""
        import os, pytest

        @pytest.mark.parametrize("n", range(5))
        def test_one(test_config, n):
            if n == 3 and os.path.exists("die"):
                os._exit(1)
        """,
        test_broken="import no_such_module",
    )
    project.run("--alluredir=sound", "test_it.py")
    Path("die").touch()
    project.run_process("-n1", "--alluredir=res", "--clean-alluredir", "--junitxml=junit.xml")
    found, sound = results("res"), results("sound")
    assert "no_such_module" in found.pop("test_broken.py")["statusDetails"]["message"]
    assert {name: result["historyId"] for name, result in found.items()} == {
        n: r["historyId"] for n, r in sound.items()
    }
    dead = found.pop("test_one[3]")
    assert (dead["status"], categories_of(dead), labels(dead)["suite"]) == ("broken", ["Crash"], "test_it")
    assert [result["status"] for result in found.values()] == ["passed"] * 4
    assert (
        properties(junit_cases("junit.xml")["test_one[3]"]).items()
        >= {"category": "Crash", "platform": "a2a3sim"}.items()
    )


def test_the_users_own_categories_and_environment_stay(project):
    project.write(test_it="def test_it(test_config): pass")
    Path("res").mkdir()
    Path("res/categories.json").write_text('[{"name": "Mine"}]')
    Path("res/environment.properties").write_text("rack=7\n")
    for seed in (1, 2):
        project.run("--alluredir=res", f"--seed={seed}")
    names = [rule["name"] for rule in json.loads(Path("res/categories.json").read_text())]
    assert names.count("Mine") == names.count("Crash") == 1
    lines = Path("res/environment.properties").read_text().splitlines()
    assert [line for line in lines if line.startswith(("rack", "seed"))] == ["seed=2", "rack=7"]


def test_another_project_sees_no_change(project):
    project.write(test_it="import pytest\n@pytest.mark.parametrize('n', [1])\ndef test_it(n): pass")
    project.run("--alluredir=res", "--junitxml=junit.xml")
    assert all(path.name.endswith(("-result.json", "-container.json")) for path in Path("res").iterdir())
    result = results("res")["test_it[1]"]
    assert (result["fullName"], result["parameters"]) == ("test_it#test_it", [{"name": "n", "value": "1"}])
    assert not properties(junit_cases("junit.xml")["test_it[1]"])


def test_a_long_case_says_what_it_is_doing(project, plain_engines, monkeypatch):
    waits = """
    def test_long(test_runner):
        def until_noticed(x, y):
            for _ in range(1000):
                if "execute" in open("stderr").read():
                    return double(x, y)
                time.sleep(0.01)

        assert test_runner.run(Double(until_noticed))
    """
    project.write(test_it=CASES + waits)
    monkeypatch.setattr("harness.engines.progress.FIRST_AFTER", 0.02)
    with open("stderr", "w") as file:
        monkeypatch.setattr(summary, "STDERR", file.fileno())
        assert project.run().ret == 0
    assert re.search(r"pto-harness: test_it.py::test_long: execute, \d+ s into the case", Path("stderr").read_text())


def test_the_users_files_are_kept_however_they_were_saved(tmp_path, capsys):
    categories, environment = tmp_path / "categories.json", tmp_path / "environment.properties"
    categories.write_text('[{"name": "Mine"}]', encoding="utf-8-sig")
    environment.write_text("site=Zürich\r\n", encoding="latin-1")
    write_categories(tmp_path)
    write_environment(tmp_path, {"seed": "1"})
    assert json.loads(categories.read_text())[-1] == {"name": "Mine"}
    assert environment.read_text(encoding="latin-1") == "seed=1\nsite=Zürich\n"
    categories.write_text("[{")
    write_categories(tmp_path)
    assert categories.read_text() == "[{" and "categories.json, which cannot be read" in capsys.readouterr().err
