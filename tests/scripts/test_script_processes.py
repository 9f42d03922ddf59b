"""A script behaves as under plain Python, whatever threads and processes it has, and ends with its run."""

import json
import os
import re
import signal
import subprocess
import sys
import textwrap

import pytest
from processes import alive, eventually

from harness import cli

KERNELS = """
import atexit, concurrent.futures, io, multiprocessing, os, signal, subprocess, sys, threading, time
import pypto.language as pl
import torch

@pl.jit
def shifted(x: pl.Tensor, out: pl.Out[pl.Tensor], row: pl.INDEX):
    with pl.at(level=pl.Level.CORE_GROUP):
        pl.store(pl.load(x, [0, 0], [8, 16]), [row, 0], out)
    return out

@pl.jit
def known(x: pl.Tensor, out: pl.Out[pl.Tensor], row: pl.INDEX):
    with pl.at(level=pl.Level.CORE_GROUP):
        pl.store(pl.load(x, [0, 0], [8, 16]), [row, 0], out)  # pto-harness: accept out-of-bounds: old news
    return out

x, out = torch.ones(8, 16), torch.zeros(8, 16)
def good(): shifted(x, out, 0)
def bad(): shifted(x, out, 4)
def accepted(): known(x, out, 4)
def late(): threading.main_thread().join(); bad()
def caught(work):
    try: work()
    except Exception: pass
def apart(how, work):
    child = multiprocessing.get_context(how).Process(target=work)
    child.start()
    return child
"""


def write(project, scripts):
    for name, main in scripts.items():
        body = textwrap.indent(textwrap.dedent(main).strip(), "    ")
        project.write(**{name: f"{KERNELS}\nif __name__ == '__main__':\n{body}\n"})


def calls(done):
    return {report.nodeid.partition(".")[0]: report for report in done.reports if report.when == "call"}


FAILING = {
    "late_thread": "threading.Thread(target=late).start()",
    "pool_of_threads": "concurrent.futures.ThreadPoolExecutor().submit(bad)",
    "exit_handler": "atexit.register(bad)",
    "forked": "apart('fork', bad).join()",
    "forked_and_left": "apart('fork', bad)",
    "forked_by_hand": "caught(bad) if os.fork() == 0 else os.wait()",
    "spawned": "apart('spawn', bad).join()",
    "leaves_at_once": "caught(bad); os._exit(0)",
}
PASSING = {
    "rewraps": "sys.stdout = io.TextIOWrapper(sys.stdout.detach()); good(); sys.stderr.close()",
    "leaves_well": "good(); os._exit(0)",
    "terminates": """
        good(); child = apart('fork', signal.pause); child.terminate(); child.join()
        assert child.exitcode == -signal.SIGTERM
    """,
    "is_main": """
        good(); import __main__
        assert __main__.good is good and __spec__ is None and sys.argv == ['is_main.py']
        assert sys.path[0] == os.getcwd() and 'is_main.py' in os.environ['PYTEST_CURRENT_TEST']
    """,
    "works_in_a_fork": "good(); apart('fork', good).join()",
    "chatters": "good(); [print('x' * 2**20) for _ in range(20)]",
    "leaves_a_child": "good(); open('pid', 'w').write(str(subprocess.Popen(['sleep', '100']).pid))",
}
EXCUSED = {
    "rises": "accepted()",
    "goes_on": "caught(accepted); good()",
    "exits_on_it": "try: accepted()\nexcept Exception: sys.exit(1)",
}
NOT_EXCUSED = {
    "asserts": "caught(accepted); good(); assert False, 'another kernel is wrong'",
    "exits_later": "caught(accepted); good(); sys.exit('another kernel is wrong')",
    "fails_in_handler": "try: accepted()\nexcept Exception: assert False, 'another kernel is wrong'",
}


def test_scripts_of_every_shape(project):
    write(project, FAILING | PASSING | EXCUSED | NOT_EXCUSED)
    done = project.run("--scripts", "--kernel-cost", "--findings-json=found.json", "--basetemp=base", "--tb=no")
    reports = calls(done)
    for name in FAILING:
        assert reports[name].longreprtext.startswith("[out-of-bounds]"), name
    for name in PASSING:
        assert reports[name].passed and not reports[name].harness["cases"][0]["findings"], reports[name].longreprtext
    assert [name for name, report in reports.items() if hasattr(report, "wasxfail")] == sorted(EXCUSED)
    for name in NOT_EXCUSED:
        assert "another kernel is wrong" in reports[name].longreprtext, name
    assert "6 accepted findings =" in done.out
    assert re.search(r"works_in_a_fork.py::main\n(  .*\n)*?  2 tasks in 2 runs", done.out)
    assert eventually(lambda: not alive(int((project.path / "pid").read_text())), 10)
    assert len(reports["chatters"].capstdout) < 2 << 20
    assert sum(path.stat().st_size for path in (project.path / "base").rglob("*") if path.is_file()) < 2 << 20
    found = json.loads((project.path / "found.json").read_text())["findings"]
    assert sorted(each["test"] for each in found) == sorted(f"{name}.py::main" for name in FAILING | NOT_EXCUSED)


def test_run_waits_for_threads_and_keeps_what_the_script_left_unflushed(project):
    main = """
        log = open('log', 'w'); log.write(repr(sys.argv[1:]))
        sys.stderr = io.TextIOWrapper(sys.stderr.detach())
        threading.Thread(target=caught, args=[late]).start()
    """
    write(project, {"model": main})
    done = project.run_process("run", "--", "model.py", "--", "-1", "--", module="harness")
    assert done.ret == 1 and "which fail it:\n[out-of-bounds]" in done.out
    assert (project.path / "log").read_text() == "['--', '-1', '--']"


@pytest.mark.parametrize(("main", "status"), [("caught(bad)", 1), ("caught(accepted)", 0), ("accepted()", 1)])
def test_the_status_of_run_after_a_finding(project, main, status):
    write(project, {"model": main})
    assert cli.main(["run", "--engine=embedded", "model.py"]) == status


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_script_ends_when_pytest_is_killed(project):
    tells = "open('part', 'w').write(f'{os.getpid()} {os.getppid()}'); os.rename('part', 'pids')"
    project.write(model=f"import os, time\nif __name__ == '__main__':\n    {tells}; time.sleep(100)")
    command = [sys.executable, "-m", "pytest", "--scripts"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True) as run:
        try:
            assert eventually((project.path / "pids").exists, 100)
        finally:
            os.killpg(run.pid, signal.SIGKILL)
    assert eventually(lambda: not any(map(alive, (project.path / "pids").read_text().split())), 10)


@pytest.mark.parametrize(
    ("pattern", "matches"),
    [("models\\a.py", True), ("./models/", True), (".", True), ("'models/a.py'", True), ("Models/a.py", False)],
)
def test_a_pattern_of_script_args_matches_or_is_named(project, pattern, matches):
    (project.path / "models").mkdir()
    project.write(**{"models/a": "if __name__ == '__main__': pass", "test_it": "def test_it(): pass"})
    (project.path / "pytest.ini").write_text(f"[pytest]\nscript_args =\n  {pattern}: --tokens 64\n")
    assert ("no script matches" not in project.run("--scripts", "test_it.py").out) == matches


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pytest.ini", "[pytest]\npypto_version = 2026-08"),
        ("pyproject.toml", "[tool.pytest.ini_options]\npypto_version = '2026-08'"),
        ("pyproject.toml", "[tool.pytest]\npypto_version = '2026-08'"),
        ("setup.cfg", "[tool:pytest]\npypto_version = 2026-08"),
    ],
)
def test_run_takes_the_version_from_the_ini_file(project, monkeypatch, capsys, name, text):
    monkeypatch.delenv("PTO_HARNESS_PYPTO_VERSION", raising=False)
    project.write(model="")
    (project.path / name).write_text(text)
    assert cli.main(["run", "model.py"]) == 0 and "PyPTO 2026-08" in capsys.readouterr().err


def test_a_test_fails_on_an_error_that_ends_one_of_its_threads(project):
    tests = """
def in_thread(work):
    thread = threading.Thread(target=work); thread.start(); thread.join()
def test_unnoticed(): in_thread(bad)
def test_expected(): in_thread(lambda: caught(bad))
"""
    project.write(test_it=KERNELS + tests)
    done = project.run("--findings-json=found.json")
    assert done.outcomes == {"test_unnoticed": "failed", "test_expected": "passed"}
    found = json.loads((project.path / "found.json").read_text())["findings"]
    assert [(each["outcome"], each["kind"], each["line"]) for each in found] == [
        ("passed", "out-of-bounds", 9),
        ("failed", "out-of-bounds", 9),
    ]


@pytest.mark.parametrize("ending", ["work()", "atexit.register(work)", "threading.Thread(target=after_main).start()"])
def test_a_launch_that_uses_threads_runs_and_is_judged_after_the_main_thread_has_ended(project, ending):
    main = f"""
        @pl.jit
        def negated(a: pl.Tensor, c: pl.Out[pl.Tensor]):
            for block in pl.spmd(64):
                for part in pl.unroll(16):
                    row = block * 256 + part * 16
                    c[row : row + 16, :] = pl.neg(a[row : row + 16, :])
            return c
        def work():
            a, c = torch.randn(16384, 128), torch.zeros(16384, 128)
            negated(a, c)
            assert torch.allclose(c, -1.002 * a, rtol=1e-2, atol=1e-2)
        def after_main(): threading.main_thread().join(); work()
        torch.set_num_threads(2)
        {ending}
    """
    write(project, {"model": main})
    report = calls(project.run("--scripts"))["model"]
    assert report.passed, report.longreprtext
    assert [each["severity"] for each in report.harness["cases"][0]["findings"]] == ["warning"]
