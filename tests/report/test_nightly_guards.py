"""Ways in which a nightly could look fine and not be. No test here needs Allure, or torch in a subprocess."""

import html
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest
from filelock import FileLock
from processes import alive, eventually
from report_kit import junit_cases, results, section

from harness import cli
from harness.report.store import NightlyFolder
from harness.session import nightly as children
from harness.session.nightly import Cancellation

SOUND = "def test_sound(test_config): pass\n"
WAITS = """
import os, pathlib, time

def test_waits(test_config):
    pathlib.Path("pids").write_text(f"{os.getpid()} {os.getppid()}")
    os.rename("pids", "waiting")
    time.sleep(60)
"""


@pytest.fixture
def nightly(project, monkeypatch, capsys):
    monkeypatch.setattr(children, "find_allure", lambda: None)
    monkeypatch.setenv("TMPDIR", str(project.path))  # A killed run cannot clear up.
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p no:hypothesispytest")

    def nightly(*options):
        status = cli.main(["nightly", "--out", "out", "-n0", *options])
        return status, Path("out/summary.md").read_text(), "".join(capsys.readouterr())

    return nightly


def nights():
    return [night["stamp"]["run_id"] for night in json.loads(Path("out/history/history.json").read_text())["nights"]]


def test_a_run_that_skips_everything_fails_in_every_file(project, nightly):
    project.write(
        test_it="""
        import pytest

        @pytest.mark.arch("a5")
        @pytest.mark.parametrize("n", range(3))
        def test_it(n): pass
        """,
        test_module="import pytest\npytest.importorskip('no_such_module')",
    )
    status, summary, _ = nightly()
    assert (status, summary.splitlines()[0]) == (1, "# Nightly FAILED")
    assert "--min-compared is 1, and 0 cases were compared" in summary
    skips = section(summary, "Skipped").splitlines()
    assert skips[0] == "4"
    assert skips[2].startswith("- 3: `needs architecture a5")
    assert skips[3].startswith("- 1: `could not import 'no_such_module'")
    assert junit_cases("out/junit.xml")["compared"].find("error") is not None
    assert results("out/allure-results")["compared"]["status"] == "broken"
    assert not Path("out/history/history.json").exists()


def test_without_allure_the_rest_is_written_and_no_old_page_stays(project, nightly):
    project.write(test_it=SOUND)
    Path("out").mkdir()
    last_week = f'<head><meta http-equiv="Content-Security-Policy" content="{children.POLICY}">'
    Path("out/index.html").write_text(last_week)
    status, summary, said = nightly("--min-compared=0", "--seed=5", "--run-id=tonight")
    assert status == 0
    assert "npm install --global allure-commandline" in summary
    assert "npm install --global allure-commandline" in said
    assert not Path("out/index.html").exists()
    assert Path("out/previous/index.html").read_text() == last_week
    assert (
        json.loads(Path("out/benchmarks.json").read_text())["run"].items() >= {"run_id": "tonight", "seed": 5}.items()
    )
    assert "test_sound" in junit_cases("out/junit.xml")


def test_an_allure_that_fails_says_why(tmp_path, monkeypatch):
    broken = tmp_path / "allure"
    broken.write_text("#!/bin/sh\necho 'JAVA_HOME is not set'\nexit 1\n")
    broken.chmod(0o755)
    monkeypatch.setattr(children, "find_allure", lambda: str(broken))
    with pytest.raises(children.PageError, match="JAVA_HOME is not set"):
        children.make_page(tmp_path, tmp_path / "index.html", "title", {}, {}, Cancellation())


def test_a_card_that_is_absent_fails(project, nightly, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    project.write(test_it=SOUND)
    status, summary, _ = nightly("--platform=cuda", "--min-compared=0")
    assert status == 2
    assert "platform cuda needs a card" in summary


def test_a_card_that_no_case_reached_fails(project, nightly):
    project.write(test_it=SOUND)
    status, summary, _ = nightly("--platform=cuda", "--codegen-only", "--min-compared=0")
    assert status == 1
    assert "platform cuda was asked for, and no case was compared on its card" in summary


def test_the_death_of_pytest_keeps_the_results_so_far(project, nightly):
    dies = "import os\ndef test_dies(test_config): os._exit(0)\ndef test_never(): pass\n"
    project.write(test_it=SOUND + dies)
    status, summary, _ = nightly("--min-compared=0")
    assert status == 1
    assert "2 of the cases never ended, the first being test_it.py::test_dies" in summary
    assert "| 1 | 0 | 0 | 0 |" in summary


def test_a_test_that_fails_only_in_its_benchmark_is_flaky_and_fails_the_run(project, nightly):
    project.write(
        conftest="def pytest_benchmark_generate_machine_info(): return {}",
        test_it="""
        import pytest

        @pytest.mark.xdist_group("together")
        def test_own(benchmark):
            benchmark.pedantic(int, rounds=2)

        def test_moody(benchmark):
            benchmark.pedantic(int)
            assert benchmark.disabled
        """,
    )
    status, summary, _ = nightly("--min-compared=0", "-n1", "--dist=loadgroup")
    assert status == 1
    assert section(summary, "Flaky").startswith("1\n\n- `test_it.py::test_moody`: passed tonight")
    assert junit_cases("out/junit.xml")["benchmark of test_it.py::test_moody"].find("error") is not None
    assert "test_own" in [entry["name"] for entry in json.loads(Path("out/benchmarks.json").read_text())["benchmarks"]]


def test_a_bad_history_or_a_second_nightly_is_refused_before_any_test(project, nightly):
    project.write(test_it=SOUND)
    Path("out/history").mkdir(parents=True)
    Path("out/history/history.json").write_text("{")
    status, summary, said = nightly()
    assert (status, summary.splitlines()[0]) == (2, "# Nightly NOT FINISHED")
    assert "history.json cannot be read" in said
    assert "[1/3]" not in said
    assert Path("out/history/history.json").read_text() == "{"
    with FileLock("out/.lock"):
        assert nightly() == (2, summary, "pto-harness nightly: another nightly is writing to out\n")


@pytest.mark.parametrize(
    "name", ["summary.md", "index.html", "coverage.lcov", "previous/junit.xml", "allure-results/notes.txt"]
)
def test_a_folder_with_files_of_the_users_is_refused_untouched(project, capsys, name):
    Path("site", name).parent.mkdir(parents=True)
    Path("site", name).write_text("mine")
    assert cli.main(["nightly", "--out=site"]) == 2
    assert f"would replace them: {name.removesuffix('/notes.txt')}." in capsys.readouterr().err
    assert [path.read_text() for path in Path("site").rglob("[!.]*") if path.is_file()] == ["mine"]


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="subtests came with pytest 9")
def test_skipped_subtests_idle_gates_control_characters_and_added_files(project, nightly):
    project.write(
        test_it=r"""
        import pytest

        @pytest.mark.parametrize("right", [True, False])
        def test_it(test_config, subtests, right):
            with subtests.test("optional"):
                pytest.skip("not here")
            assert right, "\x1b]0;title\x07 \x1b[31m \x9b2J \rover"
        """
    )
    gates = "--fail-on-cost-rise", "--fail-on-slowdown"
    _, summary, said = nightly("--min-compared=0", "--run-id=\x1b[2J", *gates)
    assert "| 1 | 1 | 0 | 0 |" in summary
    assert {name: result["status"] for name, result in results("out/allure-results").items()} == {
        "test_it[True]": "passed",
        "test_it[False]": "failed",
    }
    assert not [case for case in junit_cases("out/junit.xml").values() if case.find("skipped") is not None]
    assert all(f"{gate} checked nothing" in summary for gate in gates)
    assert r"\x1b]0;title\x07" in said and not re.search("[\x1b\x07\x9b\r]", said + summary)

    Path("out/allure-results/notes.txt").write_text("mine")
    folder = NightlyFolder(Path("out"))
    folder.start_night(summary)
    assert Path("out/allure-results/notes.txt").read_text() == "mine" and not results("out/allure-results")
    Path("out/index.html").write_text("mine")
    assert folder.foreign() == [Path("out/index.html")]


STUBBORN = """
import pathlib, signal, time

def test_waits(test_config):
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # As in a long call of a library.
    pathlib.Path("waiting").touch()
    time.sleep(60)
"""


@pytest.mark.parametrize("start", ["exec ", ""])
def test_a_job_that_github_cancels_leaves_its_reports(project, nightly, start):
    """The runner signals only the step's shell: SIGINT, SIGTERM after 7.5 s, and 2.5 s later it kills everything."""
    workflow = (Path(__file__).parents[2] / ".github/workflows/nightly.yml").read_text()
    assert "exec .venv/bin/pto-harness nightly" in workflow
    project.write(test_it=SOUND + STUBBORN)
    step = f"{start}{shlex.quote(sys.executable)} -m harness nightly --out out -n0\necho done"
    options = {"env": os.environ | {"GITHUB_ACTIONS": "true"}, "stdout": subprocess.DEVNULL, "start_new_session": True}
    with subprocess.Popen(["bash", "-e", "-c", step], **options) as shell:
        try:
            assert eventually(Path("waiting").exists, 100)
            shell.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                shell.wait(7.5)
            shell.send_signal(signal.SIGTERM)
            eventually(Path("out/history/history.json").exists, 2.5)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    assert "the cases were interrupted" in Path("out/summary.md").read_text()
    assert {"test_sound", "cases"} <= junit_cases("out/junit.xml").keys()
    assert len(nights()) == 1


def test_history_survives_a_kill_and_a_cancelled_run_reports(project, nightly):
    def stopped_by(stop, run_id, workers):
        Path("waiting").unlink(missing_ok=True)
        # As on a host without Allure, which would only make this slow.
        code = "import harness.cli as c, harness.session.nightly as n; n.find_allure = lambda: None; exit(c.main())"
        command = [sys.executable, "-c", code, "nightly", "--out=out", f"-n{workers}", f"--run-id={run_id}"]
        with subprocess.Popen(command, start_new_session=True, stdout=subprocess.DEVNULL) as child:
            while not Path("waiting").exists() and child.poll() is None:
                time.sleep(0.05)
            stop(child.pid)
        return child.returncode, Path("out/summary.md").read_text()

    project.write(test_it=SOUND)
    assert nightly("--min-compared=0", "--run-id=first")[0] == 0
    project.write(test_it=SOUND + WAITS)
    _, summary = stopped_by(lambda pid: os.kill(pid, signal.SIGKILL), "killed", workers=1)
    worker_and_pytest = Path("waiting").read_text().split()
    assert eventually(lambda: not any(map(alive, worker_and_pytest)), 3)
    assert summary.startswith("# Nightly NOT FINISHED\n\nRun `killed`")
    assert not Path("out/junit.xml").exists()
    assert nights() == ["first"]

    status, summary = stopped_by(lambda pid: os.kill(pid, signal.SIGTERM), "cancelled", workers=0)
    assert status == 130
    assert "the cases were interrupted" in summary
    assert "Compared with run `first`" in summary
    assert "Run `first`" in Path("out/previous/summary.md").read_text()
    assert nights() == ["first", "cancelled"]


def test_a_new_failure_is_traced_to_the_line_that_changed_since_it_passed(project, nightly):
    sound = (Path(__file__).parents[1] / "released/halve.py").read_text()
    project.write(test_halve=sound)
    for words in ("init -q", "add test_halve.py", "-c user.name=test -c user.email=test@example.com commit -qm sound"):
        subprocess.run(["git", *words.split()], check=True)
    assert nightly("-k", "right", "--benchmark-skip")[0] == 0
    project.write(test_halve=sound.replace("pl.mul(x, 0.5)", "pl.mul(x, 0.25)"))
    status, summary, said = nightly("-k", "right", "--benchmark-skip")
    assert status == 1 and "**Failed:**" not in summary
    changed = r"since \w{9}: test_halve.py:12: y\[:\] = pl.mul\(x, 0.25\): .*pl.mul\(x, 0.5\)"
    assert re.search(changed, html.unescape(section(summary, "New failures"))), summary + said
