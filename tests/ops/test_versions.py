"""The setting that chooses a version of PyPTO, and the rows that say how versions differ."""

import pytest
import torch

from harness import RunConfig, TestRunner, st
from harness.core import versions
from harness.core.versions import CHANGES, Added, Deprecated, NewDefault, Removed, version_of
from harness.language.source import parse
from harness.ops import dialect
from harness.ops.registry import written

TESTS = """
import pytest
from harness.core.config import session_config

def test_plain(test_runner):
    print("plain:", session_config().pypto_version)

@pytest.mark.pypto_version("2026-08")
def test_marked(test_runner):
    print("marked:", session_config().pypto_version)
"""


@pytest.fixture(autouse=True)
def _no_setting(monkeypatch):
    monkeypatch.delenv(versions.VERSION_VARIABLE, raising=False)
    monkeypatch.setattr(versions, "installed_folder", lambda: None)


def test_the_command_line_beats_the_environment_which_beats_the_ini_file(project, monkeypatch):
    def chosen(*args):
        out = project.run("-s", *args).out
        (version,) = [each for each in CHANGES if f"plain: {each}" in out]
        assert f"PyPTO {version}" in out and "marked: 2026-08" in out, out
        return version

    project.write(test_it=TESTS)
    assert chosen() == "2026-11"
    (project.path / "pytest.ini").write_text("[pytest]\npypto_version = 2026-08\n")
    assert chosen() == "2026-08"
    monkeypatch.setenv(versions.VERSION_VARIABLE, "2026-11")
    assert chosen() == "2026-11"
    assert chosen("--pypto-version", "2026-08") == "2026-08"


def test_an_unknown_version_is_a_usage_error(project):
    project.write(test_it=TESTS)
    done = project.run("--pypto-version", "2026-9")
    assert done.ret == pytest.ExitCode.USAGE_ERROR and "'2026-9'" in done.out and "2026-08" in done.out


def test_the_default_is_the_installed_toolchains(monkeypatch, tmp_path):
    monkeypatch.setattr(versions, "installed_folder", lambda: tmp_path)
    assert version_of().name == "2026-08"
    (tmp_path / "language/typing").mkdir(parents=True)
    (tmp_path / "language/typing/constexpr.py").touch()
    assert (version_of().name, version_of("2026-08").name) == ("2026-11", "2026-08")


def test_a_row_about_an_ops_parameter_names_one_that_it_has():
    """Under another spelling than the first, the row would never be consulted."""
    spellings = {str(each): each.op for each in dialect().spellings.values()}
    for row in (
        row for rows in CHANGES.values() for row in rows if isinstance(row, Added | Removed | Deprecated | NewDefault)
    ):
        if row.parameter and (op := spellings.get(row.name)):
            assert row.name == written(op.spellings[0]) and row.parameter in op.parameters, row


CARRIED = """
@pl.jit
def f(x: pl.Tensor, n: pl.Tensor, y: pl.Out[pl.Tensor]):
    with pl.at(level=pl.Level.CORE_GROUP):
        first = pl.load(x, [0, 0], [8, 8])
        for i, (total,) in pl.range(pl.read(n, [0]), init_values=(first,)):
            last = pl.yield_(pl.add(total, total))
        pl.store(pl.add(last, first), [0, 0], y)
    return y
"""


@pytest.mark.parametrize(
    ("version", "enabled", "severity"),
    [("2026-11", True, "warning"), ("2026-11", None, "error"), ("2026-08", True, "error")],
)
def test_the_buffer_ir_leaves_a_warning_of_a_shared_buffer(version, enabled, severity):
    x, count = torch.ones(8, 8), torch.tensor([2], dtype=torch.int32)
    case = st.case(parse(CARRIED), x, count, x.clone(), golden=lambda _: 5 * x, enable_buffer_ir=enabled)
    result = TestRunner(RunConfig(pypto_version=version)).run(case)
    assert [(each.code, each.severity) for each in result.findings] == [("miscompile.shared-buffer", severity)]


CHOSEN = """
@pl.jit
def f(x: pl.Tensor, flag: pl.Tensor, y: pl.Out[pl.Tensor]):
    with pl.at(level=pl.Level.CORE_GROUP):
        upper = pl.load(x, [0, 0], [16, 16], target_memory=pl.Mem.Mat)
        lower = pl.load(x, [16, 0], [16, 16], target_memory=pl.Mem.Mat)
        if pl.read(flag, [0]) > 0:
            chosen = pl.yield_(upper)
        else:
            chosen = pl.yield_(lower)
        pl.store(pl.matmul(chosen, upper), [0, 0], y)
    return y
"""


@pytest.mark.parametrize(("version", "severity"), [("2026-11", "warning"), ("2026-08", "error")])
def test_a_shared_buffer_in_mat_is_a_warning_where_upstream_tests_its_fix(version, severity):
    x, flag = torch.arange(512.0).reshape(32, 16) % 7, torch.zeros(1, dtype=torch.int32)
    case = st.case(parse(CHOSEN), x, flag, torch.zeros(16, 16), golden=lambda _: x[16:] @ x[:16])
    result = TestRunner(RunConfig(pypto_version=version)).run(case)
    assert [(each.code, each.severity) for each in result.findings] == [("miscompile.shared-buffer", severity)]
