import itertools
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from processes import alive, eventually

from benchmarks.fault_isolation import Run
from harness.cli import main
from harness.devices import pool
from harness.plugin import devices as plugin


def test_two_runs_full_of_faults_share_one_device_and_fail_no_bystander(tmp_path):
    def among_sound_cases(*faults):
        return ["sound"] * 6 + [case for fault in faults for case in (fault, "sound", "sound")]

    faults = "segfault", "hang", "killed"
    serial = Run(tmp_path, "serial", among_sound_cases(*faults), workers=0, runs=2)
    parallel = Run(tmp_path, "parallel", among_sound_cases(*faults, "xdist_killed"), workers=2, runs=2)
    assert serial.problems() + parallel.problems() == []
    turns = [name for name, _ in itertools.groupby((tmp_path / "launches").read_text().split())]
    assert len(turns) >= 3, "the runs did not overlap, so they did not compete"


STUCK = """
import ctypes, os, pathlib, subprocess
from harness import RunConfig
from harness.devices.pool import lease

def stuck(device):
    child = subprocess.Popen(["sleep", "600"])
    pathlib.Path("pids.part").write_text(f"{os.getppid()} {os.getpid()} {child.pid}")
    os.rename("pids.part", "pids")
    while True:
        ctypes.PyDLL(None).sleep(600)

def test_stuck():
    with lease(RunConfig(platform="cpu", device_ids=(0,))) as held:
        held.run(stuck, timeout=600)
"""


@pytest.mark.parametrize(
    ("how", "workers"),
    [(signal.SIGINT, 0), (signal.SIGKILL, 0), (signal.SIGKILL, 1)],
    ids=["ctrl-c", "killed", "xdist controller killed"],
)
def test_an_ended_pytest_leaves_no_process_and_no_lease(tmp_path, how, workers):
    (tmp_path / "test_stuck.py").write_text(STUCK)
    # A shell's background job inherits an ignored SIGINT.
    boot = (
        "import pytest, signal, sys; signal.signal(signal.SIGINT, signal.default_int_handler); sys.exit(pytest.main())"
    )
    with subprocess.Popen([sys.executable, "-c", boot, f"-n{workers}"], cwd=tmp_path, start_new_session=True) as run:
        try:
            assert eventually((tmp_path / "pids").exists, 120)
            pids = (tmp_path / "pids").read_text().split()
            assert all(map(alive, pids)) and pool.try_lock("cpu-0") is None
        finally:
            (os.kill if workers else os.killpg)(run.pid, how)
    assert run.returncode == (pytest.ExitCode.INTERRUPTED if how == signal.SIGINT else -how)
    assert eventually(lambda: not any(map(alive, pids)), 20)
    pool.unlock(pool.try_lock("cpu-0"))


@pytest.mark.parametrize(
    ("options", "cores", "workers"),
    [
        ({"platform": "npu"}, 2, 3),
        ({"platform": "npu"}, 64, 12),
        ({"platform": "npu", "device": "1"}, 2, 2),
        ({"platform": "cpu", "device": "0-4"}, 2, 5),
        ({"platform": "cpu"}, 2, None),
        ({"platform": "a2a3", "engine": "embedded"}, 2, None),
        ({"platform": "a2a3sim", "device": "0-4"}, 2, None),
        ({"platform": "npu", "device": "9"}, 2, None),
    ],
)
def test_n_auto_has_a_worker_for_each_device(host, monkeypatch, options, cores, workers):
    host(cards=3)
    monkeypatch.delenv("PYTEST_XDIST_AUTO_NUM_WORKERS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    monkeypatch.setattr(plugin, "option", lambda _, name: ({"engine": "auto"} | options).get(name))
    assert plugin.pytest_xdist_auto_num_workers(SimpleNamespace()) == workers


MARKED = """
import pytest
from harness import RunConfig
from harness.devices.pool import lease

def launch_without_a_binary():
    def job(device):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
    with lease(RunConfig(platform="cpu")) as held:
        held.run(job, timeout=60)

@pytest.mark.requires_op("aten::add")
def test_marked():
    launch_without_a_binary()

def test_unmarked():
    launch_without_a_binary()

def test_on_a_card():
    with lease(RunConfig(platform="a2a3")) as held:
        assert held.device.index == 1
"""

OWN_OP = """
import torch
from harness import RunConfig
from harness.devices.pool import lease

LIBRARY = torch.library.Library("NAMESPACE", "DEF")
LIBRARY.define("twice(Tensor x) -> Tensor")
LIBRARY.impl("twice", lambda x: 2 * x, "CPU")

def test_op():
    with lease(RunConfig(platform="cpu")) as held:
        assert held.run(lambda _: torch.ops.NAMESPACE.twice(torch.ones(1)), timeout=60) == 2
"""


def test_fourth_question_skips_only_a_marked_test_and_the_summary_names_a_card_set_aside(host, project):
    host(cards=2, wedged="0")
    project.write(test_marked=MARKED)
    run = project.run("-rs")
    assert run.outcomes == {"test_marked": "skipped", "test_unmarked": "failed", "test_on_a_card": "passed"}
    assert "[unsupported] the binary was not built for cpu" in run.out
    assert "op aten::add: its binary was not built for cpu" in run.out
    assert "ascend:0 (Ascend910B3, a2a3) failed its probe: aclrtCreateStream returned 507899" in run.out


@pytest.mark.parametrize("mode", ["prepend", "importlib"])
def test_an_op_that_the_test_file_registers_reaches_the_worker_in_any_import_mode(project, mode):
    (project.path / "suite").mkdir()
    project.write(**{f"suite/test_op_{mode}": OWN_OP.replace("NAMESPACE", f"harness_{mode}")})
    assert project.run(f"--import-mode={mode}").outcomes == {"test_op": "passed"}


def test_doctor_gives_the_state_of_each_card_and_a_cure_for_what_is_missing(host, capsys, monkeypatch, tmp_path):
    host(cards=3, wedged="1")
    monkeypatch.setenv("PTOAS_ROOT", str(tmp_path))
    lock = pool.try_lock("ascend-2")
    assert main(["doctor"]) == 1
    pool.unlock(lock)
    pytest.LineMatcher(capsys.readouterr().out.splitlines()).fnmatch_lines(
        [
            "  ok *embedded*",
            "  ok *ascend:0 *Ascend910B3, a2a3: passed its probe",
            "  failed *ascend:1*",
            "*Ascend code 507899*",
            "  busy *ascend:2*",
            "  missing cuda *no CUDA GPU was found*",
            "*nvidia-smi*",
            "  missing ptoas *set PTOAS_ROOT.",
        ]
    )
    assert main(["doctor", "--no-probe"]) == 0


def test_a_worker_may_die_where_xdist_sets_no_limit_on_restarts(project):
    project.write(test_it="import os\ndef test_dies(test_config): os._exit(1)\ndef test_after(test_config): pass")
    run = project.run("-d", "--tx", "popen", "--seed=1")
    assert run.outcomes == {"test_dies": "failed", "test_after": "passed"} and "INTERNALERROR" not in run.out
