"""Projects that never asked for us, each in a process of its own: what matters is what was imported first."""

import os
import subprocess
import sys

import pytest

OWN = "ANSWER = 42"
OWN_PLUGIN = "def pytest_report_header(): return 'their plugin'"
USES_OWN = "from harness.core import ANSWER\ndef test_own(): assert ANSWER == 42"


def run_pytest(folder, files, *args, cwd_on_path=False):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    start = ["-m", "pytest"] if cwd_on_path else ["-c", "import sys, pytest; del sys.path[0]; sys.exit(pytest.main())"]
    command = [sys.executable, *start, "-p", "pto_harness_entry", *args]
    alone = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    done = subprocess.run(command, cwd=folder, env=alone, capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    ("home", "more", "cwd_on_path"),
    [
        (".", {}, True),
        ("tests/unit", {}, False),
        ("src", {"conftest.py": "import sys; sys.path.insert(0, 'src'); import harness"}, False),
        (".", {"conftest.py": "pytest_plugins = ['harness.plugin']", "harness/plugin.py": OWN_PLUGIN}, False),
    ],
)
def test_a_project_keeps_its_own_harness(tmp_path, home, more, cwd_on_path):
    files = {f"{home}/harness/__init__.py": "", f"{home}/harness/core.py": OWN, "tests/unit/test_it.py": USES_OWN}
    status, said = run_pytest(tmp_path, files | more, cwd_on_path=cwd_on_path)
    assert status == 0 and "pto-harness:" not in said, said
    assert ("their plugin" in said) == ("harness/plugin.py" in more)


def test_where_ours_is_in_use_the_clash_is_named(tmp_path):
    files = {
        "a/test_ours.py": "import harness\ndef test_ours(test_config): assert type(test_config) is harness.RunConfig",
        "b/harness.py": OWN,
        "b/test_own.py": "from harness import ANSWER",
    }
    status, said = run_pytest(tmp_path, files, "--continue-on-collection-errors")
    assert status == 1 and "1 passed, 1 error" in said, said
    assert f"not your {tmp_path}/b/harness.py. Rename yours, or turn ours off with `-p no:pto-harness`" in said


@pytest.mark.skipif(pytest.version_tuple < (9,), reason="until then, pytest lets a late option pass")
def test_an_option_that_a_deep_conftest_declares_too_is_named(project):
    (project.path / "a/b").mkdir(parents=True)
    project.write(**{"a/b/conftest": "def pytest_addoption(parser): parser.addoption('--device')", "a/b/test_it": ""})
    run = project.run()
    assert "pto-harness has --device, and a conftest in a/b declares it too" in run.out and "argparse" not in run.out


@pytest.mark.parametrize("chosen", ["conftest.BEFORE", "(5, 6, 7)"])
def test_another_project_runs_with_the_garbage_collector_as_it_was_or_as_it_chose(tmp_path, chosen):
    choice = "" if chosen == "conftest.BEFORE" else f"gc.set_threshold(*{chosen})"
    test = f"import gc, conftest\n{choice}\ndef test_it(): assert gc.get_threshold()[:2] == {chosen}[:2]"
    status, said = run_pytest(tmp_path, {"conftest.py": "import gc\nBEFORE = gc.get_threshold()", "test_it.py": test})
    assert status == 0, said
