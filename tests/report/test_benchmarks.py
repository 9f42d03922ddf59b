import json
from pathlib import Path

import pytest
from report_kit import CASES

from harness import engines
from harness.core.finding import CaseError, Finding
from harness.devices.discovery import Device
from harness.devices.torch_device import LaunchTimes
from harness.report.baseline import Baseline, Timing

TESTS = """
    def test_right(test_runner):
        assert test_runner.run(Double())

    def test_two(test_runner):
        assert test_runner.run(Double()) and test_runner.run(Double())

    def test_wrong(test_runner):
        assert test_runner.run(Double(spoil_a_row))

    def test_fails_later(test_runner):
        assert test_runner.run(Double()) and False
"""
MACHINE = """
    import pytest

    @pytest.hookimpl(tryfirst=True)
    def pytest_benchmark_generate_machine_info():
        return {"cpu": {"brand_raw": "Some CPU", "count": 2}}
"""


@pytest.fixture
def bench(project):
    project.write(test_it=CASES + TESTS, conftest=MACHINE)

    def bench(*options):
        Path("b.json").unlink(missing_ok=True)
        outcome = project.run("--kernel-bench", "--benchmark-json=b.json", *options)
        text = Path("b.json").read_text() if Path("b.json").exists() else ""
        return outcome, {entry["name"]: entry for entry in json.loads(text)["benchmarks"]} if text else {}

    return bench


@pytest.fixture
def card(plain_engines, monkeypatch):
    """A GPU whose launches take as long as the test says."""

    class Card:
        name, seconds, fault, asked = "Card A", 42e-6, None, []

        def device(self):
            return Device("cuda", 0, self.name, "sm90", None)

    card = Card()

    def time_launches(self, tensors, *, rounds, warmup):
        card.asked.append(warmup)
        if card.fault:
            raise CaseError([Finding("device", "error", card.fault)])
        return LaunchTimes([card.seconds] * rounds, card.device(), "device")

    monkeypatch.setattr(type(engines.load("native")), "time_launches", time_launches, raising=False)
    monkeypatch.setattr("harness.devices.discovery.find_devices", lambda *args: [card.device()])
    return card


def test_only_checked_cases_are_timed_and_by_the_devices_clock(bench, card):
    _, timed = bench("--platform=cuda")
    assert sorted(timed) == ["test_right", "test_two", "test_two #2"]
    for entry in timed.values():
        assert entry["stats"]["median"] == pytest.approx(42e-6)
        assert entry["group"] == "device time on Card A"
        assert entry["fullname"].endswith("device time on Card A")
    assert min(card.asked) > 0


def test_a_slowdown_is_reported_until_it_is_accepted(bench, card):
    def run(seconds, *options):
        card.seconds = seconds
        outcome, timed = bench("--platform=cuda", "-k", "right", *options)
        return outcome.ret, timed["test_right"]["extra_info"]["slowdown"], outcome.out

    assert run(100e-6)[:2] == (0, False)
    assert run(108e-6, "--fail-on-slowdown")[:2] == (0, False)
    status, slower, out = run(116e-6)  # Within the threshold of the last run, but not of the baseline.
    assert (status, slower) == (0, True)
    assert "100.00 µs to 116.00 µs (+16%), device time on Card A" in out
    assert run(116e-6, "--fail-on-slowdown")[:2] == (1, True)
    assert run(116e-6, "--fail-on-slowdown", "--slowdown=20")[:2] == (0, False)
    card.name = "Card B"
    assert run(900e-6, "--fail-on-slowdown")[:2] == (0, False)
    card.name = "Card A"
    assert run(116e-6, "--fail-on-slowdown", "--update-baseline")[:2] == (0, False)
    assert run(116e-6, "--fail-on-slowdown")[:2] == (0, False)


@pytest.mark.filterwarnings("ignore:Not saving anything")
def test_a_fault_while_timing_fails_the_test(bench, card):
    card.fault = "fell off the bus"
    outcome, timed = bench("--platform=cuda", "-k", "right")
    assert (outcome.outcomes, timed) == ({"test_right": "failed"}, {})
    assert "[device] fell off the bus" in outcome.out


def test_simulator_time_is_labelled_and_kept_from_a_cards(bench, card, monkeypatch):
    bench("--platform=cuda", "-k", "right")
    monkeypatch.setattr(engines, "is_pypto_program", lambda program: True)
    monkeypatch.delattr(type(engines.load("embedded")), "time_launches")
    _, timed = bench("--platform=a2a3", "--engine=embedded", "-k", "right")
    assert timed["test_right"]["group"] == "simulator time on Some CPU, 2 cores"
    assert timed["test_right"]["extra_info"]["baseline"] is None


def test_the_native_engine_is_timed_in_its_worker(bench):
    _, timed = bench("--platform=cpu", "-k", "right")
    assert timed["test_right"]["group"] == "host time on Some CPU, 2 cores"
    assert timed["test_right"]["stats"]["min"] > 0


@pytest.mark.parametrize(
    ("option", "words"),
    [("-n2", "needs -n 0"), ("--benchmark-skip", "would time nothing"), ("--slowdown=-1", "zero or more")],
)
def test_options_that_would_time_nothing_are_refused(bench, option, words):
    outcome, _ = bench(option)
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    assert words in outcome.out


def test_a_damaged_baseline_is_refused_and_kept(bench):
    Path("old.json").write_text('{"format": "pto-harness baseline", "ver')
    outcome, _ = bench("--baseline=old.json")
    assert outcome.ret == pytest.ExitCode.USAGE_ERROR
    assert "old.json cannot be read" in outcome.out
    assert Path("old.json").read_text().endswith('"ver')


def test_the_baseline_falls_only_after_three_faster_runs():
    baseline, seen = Baseline(), []
    for seconds in (10, 5, 10, 6, 5, 4):
        timing = Timing("test", "card", "device", [seconds])
        baseline.record(timing, accept=False)
        seen.append(baseline.seconds(timing))
    assert seen == [10, 10, 10, 10, 10, 6]


@pytest.mark.parametrize(
    ("clock", "before", "samples", "slower"),
    [
        ("device", 1.0, [1.2, 1.2, 1.2], True),
        ("device", 1.0, [1.0, 1.2, 1.2], False),
        ("simulator", 1.0, [1.2], False),
        ("simulator", 1.0, [1.6], True),
        ("host", 5e-6, [10e-6], False),
    ],
)
def test_noise_is_no_slowdown(clock, before, samples, slower):
    baseline = Baseline()
    baseline.record(Timing("test", "it", clock, [before]), accept=False)
    assert baseline.is_slowdown(Timing("test", "it", clock, samples), None) is slower
