"""Markers: which tests run, on which platform and runtime, and why the others do not."""

from __future__ import annotations

import os
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

import pytest

from harness.core.config import RunConfig, using_config
from harness.core.names import choose
from harness.core.platforms import KNOWN_PLATFORM_IDS, NATIVE_PLATFORM_IDS, RUNTIMES, is_card, several_fit
from harness.core.source import signature_of
from harness.core.versions import VERSIONS, version_of
from harness.plugin.collection import CaseItem
from harness.plugin.session import refuse, settings, takes_our_fixture, uses_harness

MATRIX = "_st_platform"  # Upstream's name for the parameter that gives a test one of several platforms.
_EXTRA_SWIMLANE = "PYPTO_PHASE_FENCE_EXTRA_SWIMLANE"
MARKERS = {
    "platforms": "platforms(*names): deselect the test unless --platform has one of these",
    "arch": "arch(*names): skip the test unless it runs on one of these: a2a3, a5, cpu, sm80, sm80+ ...",
    "runtime": "runtime(*names): run on this task runtime; skip if --runtime names another",
    "pypto_version": "pypto_version(name): simulate this version of PyPTO, whatever --pypto-version says",
    "requires_op": "requires_op(*names): skip unless the torch op 'namespace::op' can run on the device",
    "manual": "manual(*platforms): leave out, on these platforms or on all, unless --manual is include or only",
    "platform_xfail": "platform_xfail(*names, reason, strict=True): expect the test to fail on these platforms",
    "multi_card": "multi_card(n): skip unless the run has n cards",
    "swimlane": "swimlane: skip unless the real runtime records a swimlane",
    "dump_args": "dump_args: skip unless the real runtime dumps its tasks' arguments",
    "extra_swimlane": f"extra_swimlane(label): skip unless {_EXTRA_SWIMLANE} is 1",
    "inline_case": "inline_case(reason): upstream's, and without effect",
    "slow": "slow: takes long; deselect with -m 'not slow'",
}


@dataclass(frozen=True)
class Assignment:
    config: RunConfig  # For the first of `platforms`.
    platforms: tuple[str, ...]  # Those that the markers leave. A case takes the first that fits its program.
    skip_reason: str | None


_PLACEMENT = pytest.StashKey[Assignment]()
_SELECTED = pytest.StashKey[list[str]]()  # Only on tests whose markers have been checked.
_PROJECT_MARKERS = pytest.StashKey[set[str]]()


@pytest.hookimpl(trylast=True)
def pytest_configure(config: pytest.Config) -> None:
    declared = {line.split(":")[0].split("(")[0].strip() for line in config.getini("markers")}
    config.stash[_PROJECT_MARKERS] = declared
    for name in MARKERS.keys() - declared:
        config.addinivalue_line("markers", MARKERS[name])


@pytest.hookimpl(trylast=True)  # So that the platform is the last part of the test's id.
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """A test that runs cases gets one item for each platform, unless it has a `platform` argument of its own."""
    chosen, item = settings(metafunc.config), metafunc.definition
    if not several_fit(chosen.platforms) or "platform" in metafunc.fixturenames or not takes_our_fixture(item):
        return
    # A fixture of a wider scope runs its cases once, whatever the test's platform.
    runs_cases = not {"test_runner", "case_run"}.isdisjoint(signature_of(metafunc.function).parameters)
    if runs_cases and version_of(chosen.config.pypto_version).does("platform-matrix"):
        if MATRIX not in metafunc.fixturenames:
            metafunc.fixturenames.append(MATRIX)
        metafunc.parametrize(MATRIX, chosen.platforms)


def _markers(item: pytest.Item, name: str) -> list[pytest.Mark]:
    """The test's markers of this name, the closest first."""
    if name in item.config.stash[_PROJECT_MARKERS] and not uses_harness(item):
        return []  # The project means something else by it.
    return [mark for node in reversed(item.listchain()) for mark in reversed(node.own_markers) if mark.name == name]


def _misused(name: str) -> ValueError:
    return ValueError(f"write the marker as {MARKERS[name].split(':')[0]}")


def _names(mark: pytest.Mark) -> list[str]:
    """Upstream's runtime passes a marker's names as one list."""
    keywords = {"reason", "strict"} if mark.name == "platform_xfail" else {"reason"}
    if mark.kwargs.keys() - keywords or not (mark.args or mark.name == "manual"):
        raise _misused(mark.name)
    return [name for arg in mark.args for name in (arg if isinstance(arg, list | tuple) else [arg])]


def _marks(item: pytest.Item, name: str) -> list[list[str]]:
    return [_names(mark) for mark in _markers(item, name)]


def _cards_needed(item: pytest.Item) -> int:
    for mark in _markers(item, "multi_card"):
        match [*mark.args, *mark.kwargs.values()]:
            case [int(count)] if count > 1:
                return count
        raise ValueError("write the marker as multi_card(n), with 2 cards or more")
    return 1


def closest(item: pytest.Item, name: str) -> list[str] | None:
    return next(iter(_marks(item, name)), None)


def _parameters(item: pytest.Item) -> dict[str, Any]:
    return dict(getattr(getattr(item, "callspec", None), "params", {}))


def matrix_platform(item: pytest.Item) -> str | None:
    """The platform that ends the item's id, if its test has an item for each of several."""
    return item.platform if isinstance(item, CaseItem) else _parameters(item).get(MATRIX)


def _required_platforms(item: pytest.Item) -> list[str]:
    """The platforms that the item's parameters name. It runs only if they agree."""
    given = _parameters(item)
    own = [given.get("platform"), getattr(given.get("_st_case"), "platform", None)]
    named = [matrix_platform(item), *(own if given and takes_our_fixture(item) else ())]
    return [platform for platform in named if isinstance(platform, str)]


def _check_names(item: pytest.Item) -> None:
    marked = (names for marker in ("platforms", "manual", "platform_xfail") for names in _marks(item, marker))
    for names in [*marked, _required_platforms(item)]:
        for name in names:
            choose("platform", name, KNOWN_PLATFORM_IDS)
    if not all(mark.kwargs.get("reason") for mark in _markers(item, "platform_xfail")):
        raise _misused("platform_xfail")
    _cards_needed(item)
    for names in _marks(item, "runtime"):
        for name in names:
            choose("runtime", name, RUNTIMES)
    for names in _marks(item, "pypto_version"):
        for name in names:
            choose("PyPTO version", name, VERSIONS)
    if _marks(item, "arch") or _marks(item, "requires_op"):
        from harness.devices import requirements

        for names in _marks(item, "arch"):
            requirements.check_arch_names(names)
        for names in _marks(item, "requires_op"):
            for name in names:
                requirements.check_op_name(name)


def _selected_platforms(item: pytest.Item) -> list[str]:
    """The offered platforms on which `platforms`, a `platform` parameter and `manual` let the test run."""
    chosen = settings(item.config)
    allowed, required, manual = closest(item, "platforms"), set(_required_platforms(item)), _marks(item, "manual")
    listed = [p for p in chosen.engines if (allowed is None or p in allowed) and required <= {p}]

    def wanted(platform: str) -> bool:
        is_manual = any(not names or platform in names for names in manual)
        return chosen.manual == "include" or is_manual == (chosen.manual == "only")

    # The CPU that comes with a simulator must not bring back a test that is manual on that simulator.
    asked = [platform for platform in listed if platform in chosen.platforms] or listed
    return [platform for platform in listed if wanted(platform)] if any(map(wanted, asked)) else []


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> Generator[None, None, None]:
    chosen = settings(config)
    chosen.active = chosen.active or any(map(uses_harness, items))
    yield  # A conftest may add markers.
    if not chosen.active:
        return
    for item in items:
        try:
            _check_names(item)
        except ValueError as error:
            refuse(config, f"{item.nodeid}: {error}")
            break
    if chosen.usage_error:
        items.clear()
    for item in items:
        item.stash[_SELECTED] = _selected_platforms(item)
    deselected = [item for item in items if not item.stash[_SELECTED]]
    if gone := set(deselected):
        config.hook.pytest_deselected(items=deselected)
        items[:] = [item for item in items if item not in gone]


def placement(item: pytest.Item) -> Assignment:
    """Where a selected test runs, unless its case says otherwise."""
    if _PLACEMENT not in item.stash:
        item.stash[_PLACEMENT] = _place(item)
    return item.stash[_PLACEMENT]


def _place(item: pytest.Item) -> Assignment:
    config, platforms = settings(item.config).config, item.stash.get(_SELECTED, [])
    if versions := closest(item, "pypto_version"):
        config = replace(config, pypto_version=versions[0])
    if not platforms:
        return Assignment(config, tuple(settings(item.config).engines), None)
    reason, runtime = None, config.runtime
    if runtimes := closest(item, "runtime"):
        if runtime is None:
            runtime = runtimes[0]
        elif runtime not in runtimes:
            reason = f"needs the runtime {' or '.join(runtimes)}, and --runtime is {runtime}"
    if archs := closest(item, "arch"):
        from harness.devices.requirements import arch_skip_reason

        reasons = {platform: arch_skip_reason(archs, platform, config.device_ids) for platform in platforms}
        if all(reasons.values()):
            reason = reason or reasons[platforms[0]]
        else:
            platforms = [platform for platform in platforms if not reasons[platform]]
    return Assignment(replace(config, platform=platforms[0], runtime=runtime), tuple(platforms), reason)


def _missing_op(item: pytest.Item, placed: Assignment) -> str | None:
    for names in _marks(item, "requires_op"):
        from harness.devices.requirements import op_skip_reason

        platform = next((platform for platform in placed.platforms if platform in NATIVE_PLATFORM_IDS), "cpu")
        for name in names:
            if reason := op_skip_reason(name, platform, placed.config.device_ids):
                return reason
    return None


def device_ids_of(config: pytest.Config) -> list[int]:
    chosen = settings(config)
    cards = [p for p in chosen.platforms if is_card(p, chosen.engines[p])]
    if chosen.config.device_ids or not cards or chosen.config.codegen_only:
        return list(chosen.config.device_ids or [0])
    from harness.devices.discovery import find_devices

    return [device.index for device in find_devices(cards[0])]


def _unmet_need(item: pytest.Item, config: RunConfig) -> str | None:
    """Why this run cannot give the test the traces or the cards that its markers ask for."""
    traces = [
        ("swimlane", "--enable-chip-swimlane", config.enable_chip_swimlane),
        ("dump_args", "--dump-args", config.enable_dump_args),
    ]
    for marker, flag, is_given in traces:
        if _markers(item, marker):
            if not is_given:
                return f"needs {flag}"
            if config.codegen_only or settings(item.config).engines[config.platform] != "pypto":
                return f"only a run on the real toolchain writes the trace of {flag}"
    if _markers(item, "extra_swimlane") and os.environ.get(_EXTRA_SWIMLANE) != "1":
        return f"needs {_EXTRA_SWIMLANE}=1"
    if (needed := _cards_needed(item)) > 1 and len(cards := device_ids_of(item.config)) < needed:
        return f"needs {needed} cards, and this run has {len(cards)}: see --device"
    return None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    if _SELECTED not in item.stash:
        return (yield)
    with using_config(placement(item).config, all_threads=True):
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if _SELECTED in item.stash:
        placed = placement(item)
        if reason := placed.skip_reason or _missing_op(item, placed) or _unmet_need(item, placed.config):
            item.add_marker(pytest.mark.skip(reason=reason))
        for mark in _markers(item, "platform_xfail"):
            if placed.config.platform in _names(mark):
                item.add_marker(pytest.mark.xfail(**{"strict": True, **mark.kwargs}))
