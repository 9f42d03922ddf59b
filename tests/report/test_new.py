from pathlib import Path

import pytest

from harness import cli


def tree():
    return {str(path): path.is_file() and path.read_text() for path in Path().rglob("*")}


def test_new_cases_pass_as_written_and_can_fail(project):
    """In a process of its own, since this one may hold our own `kernels` and `golden`."""
    for name in ("demo", "torch", "broken"):
        assert cli.main(["new", name]) == 0
    kernel = Path("kernels/broken.py")
    kernel.write_text(kernel.read_text().replace("pl.add(", "pl.sub("))
    ran = project.run_process("--strict-findings", "--platform=a2a3sim,a5sim", "-q", "--tb=no", "-rf")
    assert "4 failed, 8 passed" in ran.out, ran.out
    assert ran.out.count("FAILED st/test_broken.py") == 4


def test_a_projects_own_files_stay(project):
    project.write(conftest="mine = 1")
    assert cli.main(["new", "demo"]) == 0
    assert Path("conftest.py").read_text() == "mine = 1"


@pytest.mark.parametrize("taken", ["golden/demo.py", "st/test_demo.py", "golden.py", "st", "kernels/demo/x.py"])
def test_with_anything_in_the_way_nothing_is_written(project, capsys, taken):
    Path(taken).parent.mkdir(parents=True, exist_ok=True)
    Path(taken).write_text("mine")
    before = tree()
    assert cli.main(["new", "demo"]) == 1
    assert tree() == before
    assert taken.removesuffix("/x.py") in capsys.readouterr().err


@pytest.mark.parametrize("name", ["../up", "a-b", "2d", "class", "", "a\n", "test_x", "conftest", "x" * 300])
def test_a_name_that_cannot_be_a_module_is_refused(project, capsys, name):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["new", name])
    assert "argument NAME" in capsys.readouterr().err
    assert not tree()
