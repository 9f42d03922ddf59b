import shutil
import subprocess
from pathlib import Path

import pytest

from harness.devices import discovery, pool


@pytest.fixture(autouse=True)
def private_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("PTO_HARNESS_LOCK_DIR", str(tmp_path / "locks"))


@pytest.fixture(scope="session")
def fake_libraries(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the fake drivers need a C compiler")
    folder = tmp_path_factory.mktemp("drivers")
    source = Path(__file__).with_name("fake_drivers.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libascendcl.so", source], check=True)
    shutil.copy(folder / "libascendcl.so", folder / "libcuda.so.1")
    return folder


@pytest.fixture
def host(fake_libraries, tmp_path, monkeypatch):
    """`host(cards=2, soc="Ascend910B3")` sets what the fake drivers answer."""

    def describe(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"FAKE_{name.upper()}", str(value))
        discovery.discover.cache_clear()

    monkeypatch.setenv("LD_LIBRARY_PATH", str(fake_libraries), prepend=":")
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(discovery, "DEVICE_NODES", tmp_path)
    monkeypatch.setattr(pool, "PROBE_PAUSES", (0.0, 0.0))
    monkeypatch.setattr(pool.POOL, "probed", set())
    monkeypatch.setattr(pool.POOL, "set_aside", {})
    describe(soc="Ascend910B3")
    yield describe
    discovery.discover.cache_clear()
    pool.POOL.worker.stop()
