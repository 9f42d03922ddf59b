"""Accepting a finding, by a comment or in a file, for cases, direct calls and scripts."""

import sys

import pytest

from harness import cli
from harness.core.accepted import read_comments, read_listing
from harness.report.history import Journal

HEAD = """
import pytest, torch
import pypto.language as pl
from harness import DataType, PTOTestCase, TensorSpec

FULL = pl.Tensor[[16, 16], pl.FP32]

@pl.jit
def kernel(
    x: FULL,
    out: pl.Out[FULL],  {out}
):
{body}
    return out

def expected(x):
    out = torch.zeros(16, 16)
    out[:8] = x[:8]
    return out

class TestIt(PTOTestCase):
    CASES = [{{"name": "case"}}]
    def define_tensors(self):
        x = TensorSpec("x", [16, 16], DataType.FP32, init_value=torch.randn)
        return [x, TensorSpec("out", [16, 16], DataType.FP32, is_output=True)]  {spec}
    def get_program(self):
        return kernel
    def compute_expected(self, tensors, params=None):
        tensors["out"][:] = expected(tensors["x"])

def test_direct():
    x, out = torch.randn(16, 16), torch.ones(16, 16)
    kernel(x, out)
    assert out.equal(expected(x))

if __name__ == "__main__":
    test_direct()
"""
IN_KERNEL = "    with pl.at(level=pl.Level.CORE_GROUP):\n"
TOP = IN_KERNEL + "        pl.store(pl.load(x, [0, 0], [8, 16]), [0, 0], out)\n"
WHOLE = TOP + "        pl.store(pl.tile.full([8, 16], pl.FP32, value=0.0), [8, 0], out)\n"
ONE_BLOCK = "    for block in pl.spmd(1):\n"
SCRATCH = "    scratch = pl.create_tensor([16, 16], dtype={})  {}\n"
COPY_SCRATCH = "        pl.store(pl.load(scratch, [0, 0], [8, 16]), [8, 0], out)\n"


def accept(kinds):
    return f"# pto-harness: accept {kinds}: old news"


def write(project, body, out="", spec=""):
    project.write(test_it=HEAD.format(body=body, out=out, spec=spec))


def outcomes(done):
    calls = (report for report in done.reports if report.when == "call")
    return ["xfailed" if hasattr(report, "wasxfail") else report.outcome for report in calls]


GOING_ON = {
    "unwritten": TOP,
    "uninitialized": SCRATCH.format("pl.FP32", "{}") + TOP + COPY_SCRATCH,
    "uninitialized as an address": SCRATCH.format("pl.INT32", "")
    + WHOLE
    + "        row = pl.cast(pl.read(scratch, [0, 0]), pl.INDEX)\n"
    + "        pl.store(pl.load(x, [row, 0], [8, 16]), [0, 0], out)  {}\n",
    "race": WHOLE
    + "    for block in pl.spmd(2):\n"
    + "        value = 1.0 - pl.cast(pl.cast(block, pl.INT32), pl.FP32)\n"
    + "        {}\n"
    + "        pl.store(pl.add(pl.tile.full([1, 16], pl.FP32, value=0.0), value), [8, 0], out)\n",
    "out-of-bounds": WHOLE
    + ONE_BLOCK
    + "        wide = pl.load(x, [pl.max(block, 4), 0], [16, 16])  {}\n"
    + "        pl.store(pl.slice(wide, [4, 16], [0, 0]), [4, 0], out)\n",
    "alignment": WHOLE + "        narrow = pl.load(x, [0, 0], [8, 3])  {}\n        pl.store(narrow, [0, 0], out)\n",
}


@pytest.mark.parametrize("name", GOING_ON)
def test_an_accepted_finding_is_counted_and_the_result_is_still_compared(project, name):
    kind, body = name.split()[0], GOING_ON[name]
    write(project, body.format(""))
    done = project.run()
    assert outcomes(done) == ["failed", "failed"] and f"[{kind}" in done.out
    write(project, body.format(accept(kind)), out=accept(kind) * (kind == "unwritten"))
    done = project.run("--strict-findings")
    assert outcomes(done) == ["passed", "passed"], done.out
    assert "pto-harness: 1 accepted finding =" in done.out and "old news (in 2 tests)" in done.out
    wrong = body.format(accept(kind)).replace("(x, [", "(y, [")
    write(project, f"    y = pl.create_tensor([16, 16], dtype=pl.FP32, init_value=3)\n{wrong}", out=accept("unwritten"))
    assert outcomes(project.run("--pypto-version=2026-08")) == ["failed", "failed"]


def test_accepted_memory_hides_no_other(project):
    """Where two undefined values meet, the result remembers only one of them."""
    first, second = (
        SCRATCH.format("pl.FP32", "").replace("scratch", "other"),
        SCRATCH.format("pl.FP32", accept("uninitialized")),
    )
    added = "        both = pl.add(pl.load(scratch, [0, 0], [8, 16]), pl.load(other, [0, 0], [8, 16]))\n"
    added += "        pl.store(both, [8, 0], out)\n"
    for allocations in first + second, second + first:
        write(project, allocations + TOP + added)
        done = project.run("-k", "case")
        assert outcomes(done) == ["failed"] and "other = pl.create_tensor" in done.out


def test_what_is_read_past_the_end_is_undefined(project):
    load = f"        wide = pl.load(x, [pl.max(block, 12), 0], [8, 16])  {accept('out-of-bounds')}\n"
    write(project, TOP + ONE_BLOCK + load + "        pl.store(wide, [8, 0], out)\n")
    done = project.run("-k", "case")
    assert outcomes(done) == ["failed"] and "reached 64 of the 256" in done.out and "reads past the end" in done.out


def test_a_run_without_a_result_never_passes(project):
    store = f"        pl.store(pl.load(x, [0, 0], [8, 16]), [block + 9, 0], out)  {accept('out-of-bounds')}\n"
    write(project, WHOLE + ONE_BLOCK + store)
    done = project.run()
    assert outcomes(done) == ["xfailed", "xfailed"] and done.ret == 0 and "1 accepted finding" in done.out


def test_another_kind_or_line_is_not_accepted(project):
    write(project, TOP.replace("GROUP):", f"GROUP):  {accept('unwritten')}"), out=accept("race"))
    assert outcomes(project.run()) == ["failed", "failed"]


LISTING = """
[[accept]]
kind = "unwritten"
file = "test_it.py"
code = "out:pl.Out"
reason = "old news"

[[accept]]
kind = "race"
file = "removed.py"
line = 3
reason = "older news"
"""


def test_a_finding_that_no_longer_occurs_is_reported_if_its_kernel_ran(project):
    (project.path / "pto-accepted.toml").write_text(LISTING)
    project.write(test_other="def test_nothing(test_config):\n    pass")
    write(project, TOP)
    done = project.run("-p", "harness.plugin.nightly", "--nightly-journal=journal")
    assert done.ret == 0 and "1 accepted finding, and 1 that no longer occurs" in done.out
    assert sorted(Journal.read(project.path / "journal").accepted.values()) == [0, 2]
    assert "no longer occurs: [race] removed.py, which does not exist (entry 2" in done.out
    write(project, WHOLE)
    assert "no longer occurs: [unwritten] test_it.py:11 (entry 1 of pto-accepted.toml): old news" in project.run().out
    assert "[unwritten]" not in project.run("test_other.py").out


def test_an_accepted_finding_kills_no_mutant(project):
    write(
        project,
        GOING_ON["race"].format(accept("race")) + IN_KERNEL + "        unused = pl.exp(pl.load(x, [0, 0], [8, 16]))",
    )
    assert "survived" in project.run("-k", "case", "--mutate").out


def test_a_script_under_run(project, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", sys.argv[:])
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setattr("harness.engines.real_toolchain_present", lambda: False)
    write(project, TOP)
    (project.path / "list.toml").write_text(LISTING)
    assert cli.main(["run", "--accepted", "list.toml", "test_it.py"]) == 0
    assert "accepted: [unwritten] test_it.py:11" in capsys.readouterr().err
    assert cli.main(["run", "--accepted", "nowhere.toml", "test_it.py"]) == 2


def test_which_lines_a_comment_covers():
    text = f"""def f(
    a,  {accept("race")}
    b,
):
    {accept("ring, Dtype")}

    c = "{accept("deadlock")}"
    d = g(
        1
    )  # noqa {accept("capacity")}
"""
    covered = {each.kind: sorted(each.lines) for each in read_comments("f.py", text)[0]}
    assert covered == {"race": [2], "ring": [7], "dtype": [7], "capacity": [8, 9, 10]}


@pytest.mark.parametrize(
    ("comment", "says"),
    [
        ("accept unwriten: why", "did you mean 'unwritten'"),
        ("accept race", "a reason"),
        ("accept crash: why", "cannot be"),
    ],
)
def test_a_malformed_comment(comment, says):
    acceptances, (finding,) = read_comments("f.py", f"a = 1\nb = 2  # pto-harness: {comment}\n")
    assert not acceptances and says in finding.message and finding.line == 2


@pytest.mark.parametrize("body", [WHOLE, TOP + "        pl.no_such_op(x)"])
def test_a_malformed_comment_fails_whatever_else_is_found(project, body):
    write(project, body, out="# pto-harness: accept unwritten")
    done = project.run()
    assert outcomes(done) == ["failed", "failed"] and done.out.count("needs a kind and a reason") >= 2


@pytest.mark.parametrize(
    ("old", "new", "says"),
    [
        ('reason = "older news"', "", "entry 2: `reason` is missing"),
        ("code =", "cod =", "entry 1: unknown key 'cod'; did you mean 'code'"),
        ("line = 3", 'line = "3"', "`line` must be a number"),
        ("line = 3", "", "say where in the file"),
        ("out:pl.Out", "expected(", "several functions"),
        ('"race"', "race", "line 9"),
        ("\n", "version = 2\n", "reads `version = 1`"),
    ],
)
def test_a_malformed_list(project, old, new, says):
    write(project, TOP)
    (project.path / "list.toml").write_text(LISTING.replace(old, new, 1))
    with pytest.raises(ValueError, match=says):
        read_listing(project.path / "list.toml")


def test_a_list_saved_on_windows(project):
    write(project, TOP)
    text = LISTING.replace('"test_it.py"', r"'.\test_it.py'").replace("unwritten", " Unwritten")
    (project.path / "list.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    first, _ = read_listing(project.path / "list.toml")
    assert (first.kind, first.lines) == ("unwritten", {11})


def test_an_accepted_mismatch_is_expected_to_fail(project):
    write(project, WHOLE.replace("0.0", "1.0"), spec=accept("mismatch"))
    done = project.run("-k", "case")
    assert outcomes(done) == ["xfailed"], done.out


SEVERAL_CASES = """
from hypothesis import strategies

class Off(TestIt):
    "Its golden is wrong in a way that is accepted, or that is not."
    __test__ = False
    def __init__(self, known):
        super().__init__()
        self.known = known
    def define_tensors(self):
        x, out = super().define_tensors()
        return [x, out if self.known else TensorSpec("out", [16, 16], DataType.FP32, is_output=True)]
    def compute_expected(self, tensors, params=None):
        tensors["out"][:] = expected(tensors["x"]) + 1

class TestSearch(Off):
    __test__ = True
    CASES = [
        {"name": "all_known", "params": {"known": strategies.just(True)}},
        {"name": "one_unknown", "params": {"known": strategies.sampled_from([True, False])}},
    ]

@pytest.mark.parametrize("second", [True, False])
def test_loop(test_runner, second):
    for known in True, second:
        assert test_runner.run(Off(known)).passed

def test_unread(test_runner):
    test_runner.run(Off(False))
    test_runner.run(Off(True))

@pytest.fixture(scope="module")
def shared(test_runner):
    return test_runner.run(Off(True))

@pytest.mark.parametrize("reader", [1, 2])
def test_shared(shared, reader):
    assert shared.passed
"""


def test_an_accepted_case_excuses_no_other_case_of_its_test(project):
    project.write(test_it=HEAD.format(body=WHOLE, out="", spec=accept("mismatch")) + SEVERAL_CASES)
    done = project.run("-k", "Search or loop or unread or shared")
    assert outcomes(done) == ["xfailed", "failed", "xfailed", "failed", "failed", "xfailed", "xfailed"], done.out
