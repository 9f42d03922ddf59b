"""The cases in st/ fail when their kernels are wrong, and paged attention takes exactly the rings that it should."""

import ast
import importlib.util
from pathlib import Path

import pytest

from harness import RunConfig, TestRunner
from kernels import attention_steps, paged_attention
from st import test_online_update, test_paged_attention

RUNNER = TestRunner(RunConfig(engine="embedded"))


def break_branch(folder, is_first, is_last):
    """The module of paged attention, with the last store of one branch of `online_update` off by a thousandth."""
    tree = ast.parse(Path(paged_attention.__file__).read_text())
    (body,) = (node.body for node in ast.walk(tree) if getattr(node, "name", None) == "online_update")
    for flag, value in ("is_first", is_first), ("is_last", is_last):
        (choice,) = (node for node in body if isinstance(node, ast.If) and ast.unparse(node.test) == flag)
        body = choice.body if value else choice.orelse
    store = body[-1].value
    store.args[0] = ast.parse(f"pl.mul({ast.unparse(store.args[0])}, 1.001)", mode="eval").body
    (file := folder / "broken.py").write_text(ast.unparse(tree))
    spec = importlib.util.spec_from_file_location("broken", file)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("is_last", [0, 1])
@pytest.mark.parametrize("is_first", [0, 1])
def test_a_broken_branch_of_online_update_fails_exactly_its_cases(is_first, is_last, tmp_path, monkeypatch):
    monkeypatch.setattr(attention_steps, "paged_attention", break_branch(tmp_path, is_first, is_last).paged_attention)
    suite, broken = test_online_update.TestOnlineUpdate, 0
    for entry in suite.CASES:
        result = RUNNER.run(suite(params=entry["params"]))
        takes_it = (entry["params"]["is_first"], entry["params"]["is_last"]) == (is_first, is_last)
        assert result.passed != takes_it, entry["name"]
        assert {finding.kind for finding in result.findings} <= {"mismatch"}, result.error
        broken += takes_it
    assert broken >= 3


@pytest.mark.parametrize("scope", ["TestAutoScopeOnHostGraph", "TestManualScopeOnHostGraph"])
@pytest.mark.parametrize("name", test_paged_attention.FULL_SIZE)
def test_a_full_size_sequence_takes_exactly_its_share_of_the_heap(name, scope):
    suite = getattr(test_paged_attention, scope)
    (entry,) = (entry for entry in suite.CASES if entry["name"].endswith(name))
    params = entry["params"]
    share, remainder = divmod(entry["config"]["runtime_env"]["ring_heap"], len(params["contexts"]))
    assert remainder == 0

    def run(heap):
        config = RunConfig(runtime="host_build_graph", ring_heap=heap)
        return RUNNER.run(suite(config, params=params | {"contexts": params["contexts"][:1]}))

    enough = run(share)
    assert enough.passed, enough.error
    assert [finding.kind for finding in run(share - 1).findings] == ["ring"]


@pytest.mark.parametrize("scope", ["TestAutoScopeOnHostGraph", "TestManualScopeOnHostGraph"])
@pytest.mark.parametrize(("contexts", "fits"), [([16, 32, 32, 32], True), ([16] * 5 + [5], True), ([128], False)])
def test_a_sequence_takes_one_task_and_four_for_each_block(scope, contexts, fits):
    """32, 30 and 33 tasks, in a window of 32."""
    params = {"dtype": "BF16", "heads": 16, "head_dim": 16, "block_size": 16, "contexts": contexts}
    config = RunConfig(runtime="host_build_graph", ring_task_window=32)
    result = RUNNER.run(getattr(test_paged_attention, scope)(config, params=params))
    assert [finding.kind for finding in result.findings] == ([] if fits else ["ring"]), result.error
