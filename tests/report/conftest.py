import os
import shutil

import pytest

from harness.session.nightly import HOW_TO_GET, find_allure


def _need(path, advice):
    """A laptop may lack a tool. CI may not."""
    if not path:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(advice)
    return path


@pytest.fixture
def allure_command(monkeypatch):
    monkeypatch.setenv("JAVA_OPTS", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC")  # A third less time for a small report.
    return _need(find_allure(), f"needs the allure command: `make allure`. {HOW_TO_GET}")


@pytest.fixture(scope="session")
def chromium():
    found = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    return _need(found, "needs Chromium or Chrome on PATH")


@pytest.fixture(scope="session")
def sshd_command():
    found = shutil.which("sshd", path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin"]))
    _need(os.geteuid() != 0 or os.path.isdir("/run/sshd"), "as root, sshd needs the folder /run/sshd")
    return _need(shutil.which("ssh") and found, "needs OpenSSH's server and client")
