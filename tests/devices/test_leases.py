import os
import signal
import stat
import threading
import time

import pytest

from harness import RunConfig
from harness.core.config import PRESENT_TEST, PresentTest
from harness.core.finding import CaseError, Finding
from harness.devices import pool, torch_device
from harness.devices.pool import lease, lease_together
from harness.devices.serve import phase

CPU = RunConfig(platform="cpu")
CARDS = RunConfig(platform="a2a3")


def run(job, config=CPU, **options):
    with lease(config) as held:
        return held.run(job, **{"timeout": 30, **options})


def fault(job, config=CPU, **options):
    with pytest.raises(CaseError) as caught:
        run(job, config, **options)
    (finding,) = caught.value.findings
    return finding


def pid(device):
    return os.getpid()


def index(device):
    return device.index


def test_the_worker_is_reused_until_the_key_changes():
    first = run(pid, worker_key="one")
    assert os.getpid() != first == run(pid, worker_key="one") == run(pid)
    assert run(pid, worker_key="two") != first


@pytest.mark.parametrize("victim", ["worker", "keeper"])
def test_a_process_killed_between_jobs_fails_nobody(victim):
    worker, keeper = run(lambda _: (os.getpid(), os.getppid()))
    os.kill(worker if victim == "worker" else keeper, signal.SIGKILL)
    if victim == "keeper":
        os.waitid(os.P_PID, keeper, os.WEXITED | os.WNOWAIT)
    assert run(pid) != worker


def test_a_job_sees_the_present_environment_and_its_output_reaches_the_test(monkeypatch, tmp_path, capsys):
    run(pid)
    monkeypatch.setenv("SET_LATE", "yes")
    monkeypatch.chdir(tmp_path)
    assert run(lambda _: (os.environ["SET_LATE"], os.getcwd(), os.write(1, b"from C\n"))) == ("yes", str(tmp_path), 7)
    assert capsys.readouterr().out == "from C\n"
    monkeypatch.delenv("SET_LATE")
    assert run(lambda _: os.environ.get("SET_LATE")) is None


def test_a_jobs_own_findings_come_through_and_keep_the_worker():
    def job(device):
        raise CaseError([Finding("ring", "error", "heap exhausted", "kernel.py", 7)])

    worker = run(pid)
    assert fault(job) == Finding("ring", "error", "heap exhausted", "kernel.py", 7)
    assert run(pid) == worker


def test_waiting_for_a_lease_and_loading_a_job_do_not_count_against_the_timeout():
    class SlowToLoad:
        def __reduce__(self):
            return time.sleep, (0.8,)

    slow, lock = SlowToLoad(), pool.try_lock("cpu-0")
    released = threading.Event()
    threading.Timer(0.8, lambda: (released.set(), pool.unlock(lock))).start()
    assert run(lambda _: slow, RunConfig(platform="cpu", device_ids=(0,)), timeout=0.5) is None
    assert released.is_set()


def test_a_busy_device_is_passed_over_and_a_lease_nests():
    lock, config = pool.try_lock("cpu-0"), RunConfig(platform="cpu", device_ids=(0, 1))
    with lease(config) as outer:
        assert outer.device.index == run(index, config) == 1
        assert pool.try_lock("cpu-1") is None
    pool.unlock(lock)
    pool.unlock(pool.try_lock("cpu-1"))


def test_any_user_can_take_a_lock_whatever_its_makers_umask():
    before = os.umask(0o077)
    try:
        pool.unlock(pool.try_lock("cpu-0"))
    finally:
        os.umask(before)
    assert stat.S_IMODE(pool.lock_folder().stat().st_mode) == 0o1777
    assert stat.S_IMODE((pool.lock_folder() / "cpu-0.lock").stat().st_mode) == 0o444


def test_an_unusable_lock_folder_is_a_finding_with_the_cure():
    pool.lock_folder().touch()
    finding = fault(pid, RunConfig(platform="cpu", device_ids=(0,)))
    assert finding.kind == "device" and "PTO_HARNESS_LOCK_DIR" in finding.message


def test_cards_that_fail_their_probe_are_set_aside_and_the_job_goes_to_another(host, monkeypatch):
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)
    host(cards=3, wedged="0", corrupting="1")
    assert run(index, CARDS) == 2
    reasons = {device.index: reason for device, (_, reason) in pool.POOL.set_aside.items()}
    assert "aclrtCreateStream returned 507899" in reasons[0] and "came back changed" in reasons[1]


def test_a_card_is_probed_again_after_a_fault_whose_code_is_explained(host):
    def job(device):
        phase("launch")
        raise RuntimeError("run failed with code 507018")

    host(cards=2)
    first = run(index, CARDS)
    finding = fault(job, CARDS)
    assert finding.kind == "device"
    assert f"phase 'launch' on ascend:{first} (Ascend910B3, a2a3)" in finding.message
    assert "Ascend code 507018: the AI CPU" in finding.message
    host(wedged=first)
    assert run(index, CARDS) == 1 - first


def test_with_no_sound_card_cases_fail_until_one_recovers(host, monkeypatch):
    host(cards=1, wedged="0")
    finding = fault(index, CARDS)
    assert finding.kind == "device" and "every device has failed its probe" in finding.message
    host(wedged="")
    assert fault(index, CARDS).kind == "device"
    monkeypatch.setattr(pool, "RETRY_AFTER", 0.0)
    assert run(index, CARDS) == 0
    assert not pool.POOL.set_aside


def test_a_spoiled_context_costs_one_job_and_the_worker(host, monkeypatch):
    def probe(device):
        if getattr(os, "spoiled", False):
            raise RuntimeError("sticky error")

    def spoil(device):
        os.spoiled = True
        raise RuntimeError("an illegal memory access was encountered")

    host(gpus="90")
    monkeypatch.setattr(torch_device, "probe", probe)
    gpu = RunConfig(platform="cuda")
    worker = run(pid, gpu)
    finding = fault(spoil, gpu)
    assert finding.kind == "device" and "cuda:0 (Fake GPU, sm90)" in finding.message
    assert run(pid, gpu) != worker
    assert fault(lambda _: 1 / 0, gpu).kind == "crash"


def test_on_a_mixed_host_a_marked_test_gets_a_gpu_that_fits(host, monkeypatch):
    host(gpus="7590")
    monkeypatch.setattr(torch_device, "probe", lambda device: None)
    with PRESENT_TEST.using(PresentTest(archs=("sm80+",))):
        assert run(lambda device: device.arch, RunConfig(platform="cuda")) == "sm90"


def test_a_case_that_waits_for_several_cards_holds_none_of_them(host):
    host(cards=2)
    first, second = (device.lock_name for device in pool.find_devices("a2a3"))
    taken, was_free = [pool.try_lock(second)], []

    def while_waiting():
        lock = pool.try_lock(first)
        was_free.append(lock is not None)
        for each in (lock, taken.pop()):
            pool.unlock(each)

    with PRESENT_TEST.using(PresentTest(while_waiting=while_waiting)), lease_together(CARDS, 2) as held:
        assert [device.index for device in held.devices] == [0, 1]
        assert pool.try_lock(first) is pool.try_lock(second) is None
    assert was_free == [True]
