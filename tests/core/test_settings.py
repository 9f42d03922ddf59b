import pickle
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import replace

import pytest

from harness import RunConfig
from harness.core.config import overlay, resolve_config, session_config, using_config
from harness.core.platforms import BackendType
from harness.core.rings import RING_VARIABLES, resolve_rings


@pytest.fixture(autouse=True)
def no_ring_variables(monkeypatch):
    for name in RING_VARIABLES.values():
        monkeypatch.delenv(name, raising=False)


def test_a_config_inherits_what_it_does_not_set():
    with using_config(RunConfig(platform="a5sim", seed=7, runtime="host_build_graph")):
        config = resolve_config(RunConfig(rtol=0.0))
        assert (config.platform, config.seed, config.runtime, config.rtol) == ("a5sim", 7, "host_build_graph", 0.0)
        assert config.backend_type is BackendType.Ascend950
        assert resolve_config(pickle.loads(pickle.dumps(RunConfig()))).platform == "a5sim"


def test_naming_the_default_platform_is_a_choice():
    with using_config(RunConfig(platform="a5sim")):
        assert resolve_config(RunConfig(platform="a2a3sim")).platform == "a2a3sim"


@pytest.mark.parametrize(
    ("name", "outer"), [("case_timeout", 30), ("seed", 7), ("strict_findings", True), ("rtol", 0.5), ("enable_pmu", 2)]
)
def test_a_setting_wins_even_if_it_equals_the_default(name, outer):
    default, assigned = getattr(RunConfig(), name), RunConfig()
    named = RunConfig(**{name: default})
    setattr(assigned, name, default)
    copies = [replace(named, atol=1), deepcopy(named), pickle.loads(pickle.dumps(named)), overlay(RunConfig(), named)]
    with using_config(RunConfig(**{name: outer})):
        for config in [named, assigned, *copies]:
            assert getattr(resolve_config(config), name) == default
        for unset in [RunConfig(), replace(RunConfig(), atol=1), overlay(RunConfig(), RunConfig(atol=1))]:
            assert getattr(resolve_config(unset), name) == outer


def test_no_preference_is_not_a_choice():
    with using_config(RunConfig(engine="embedded", runtime="host_build_graph")):
        config = resolve_config(RunConfig(engine="auto", runtime=None))
    assert (config.engine, config.runtime) == ("embedded", "host_build_graph")


def test_another_thread_sees_the_settings_of_the_test_but_not_those_of_a_case():
    with using_config(RunConfig(seed=1), all_threads=True), using_config(RunConfig(seed=2)):
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(session_config).result().seed == 1
        assert session_config().seed == 2


def test_the_ambient_config_is_restored_and_cannot_be_changed_through_a_copy():
    before = session_config()
    with pytest.raises(KeyError), using_config(RunConfig(seed=3)):
        raise KeyError
    session_config().seed = 99
    assert session_config() == before


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"platform": "a5smi"}, "did you mean 'a5sim'"),
        ({"runtime": "host_graph"}, "did you mean 'host_build_graph'"),
        ({"engine": "embeded"}, "did you mean 'embedded'"),
        ({"atol": float("nan")}, "atol must be"),
        ({"rtol": -1}, "rtol must be"),
        ({"case_timeout": 0}, "case_timeout must be"),
        ({"ring_task_window": 100}, "power of two"),
        ({"ring_task_window": True}, "power of two"),
        ({"ring_heap": 1023}, "1024 or more"),
        ({"ring_dep_pool": [4, 4]}, "4 sizes, not 2"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        RunConfig(**settings)


@pytest.mark.pypto_version("2026-08")
def test_each_ring_takes_the_case_then_the_variable_then_the_default(monkeypatch):
    monkeypatch.setenv("PTO2_RING_TASK_WINDOW", "8,16,32,0")
    config = resolve_config(RunConfig(ring_task_window=[64, 128, 0, 0]), RunConfig(ring_task_window=[256, 0, 0, 0]))
    rings = resolve_rings(config)
    assert rings.task_window == (256, 128, 32, 16384)
    assert (rings.heap, rings.dep_pool, rings.findings) == ((2**28,) * 4, (16384,) * 4, ())


@pytest.mark.pypto_version("2026-08")
def test_host_build_graph_has_one_ring(monkeypatch):
    monkeypatch.setenv("PTO2_RING_HEAP", "2048,2048,2048,2048")
    rings = resolve_rings(resolve_config(RunConfig(runtime="host_build_graph", ring_task_window=[8, 16, 32, 64])))
    assert (rings.task_window, rings.heap) == ((8,) * 4, (2**28,) * 4)
    assert "takes no list" in rings.findings[0].message


@pytest.mark.parametrize("text", ["4G", "0x1000", "1_024", "-2048", "12", "1024,2048"])
@pytest.mark.pypto_version("2026-08")
def test_a_bad_variable_is_warned_of_and_ignored(monkeypatch, text):
    monkeypatch.setenv("PTO2_RING_HEAP", text)
    rings = resolve_rings(resolve_config())
    assert rings.heap == (2**28,) * 4
    assert [(f.kind, f.severity) for f in rings.findings] == [("ring", "warning")]
    assert f"PTO2_RING_HEAP={text}" in rings.findings[0].message
