"""Runs one script as a test, and judges it by its findings and its exit status."""

from __future__ import annotations

import os
import shlex
import signal
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytest

from harness.case_run import CaseRun
from harness.core.accepted import UNDEFINED
from harness.core.case import RunResult
from harness.core.config import RunConfig, session_config
from harness.core.finding import CaseError, Finding, errors_first, render
from harness.core.platforms import DEFAULT_RUNTIME, arch_of, is_card
from harness.core.source import Place
from harness.plugin.case_log import CASE_LOG
from harness.plugin.observing import OBSERVED_ELSEWHERE, OBSERVERS
from harness.plugin.options import options
from harness.plugin.session import settings
from harness.plugin.summary import PROGRESS
from harness.session.findings import AcceptedFindings
from harness.session.forks import ScriptRun, ScriptServer
from harness.session.options import OPTIONS
from harness.session.script import Script

_LINES_SHOWN = 15
_SERVER = pytest.StashKey[ScriptServer]()


def run_as_test(item: pytest.Item, line: int, arguments: Sequence[str], scratch: Path) -> None:
    """`line` is that of the script's main block."""
    config = session_config()
    if config.codegen_only:
        pytest.skip("a script cannot be told to compile only: give it its own option for that in script_args")
    engine = settings(item.config).engines[config.platform]
    item.config.stash[PROGRESS].pytest_harness_phase(item, "the script")
    started = time.perf_counter()
    with ExitStack() as stack:
        device, where = config.device_id, f"PyPTO's simulator {config.platform}"
        if is_card(config.platform, engine):
            from harness.devices.pool import lease

            try:
                card = stack.enter_context(lease(config)).device
            except CaseError as no_card:
                pytest.fail(render(no_card.findings), pytrace=False)
            device, where = card.index, str(card)
        script = script_of(item, arguments, config, device)
        ran = _server(item.config).run(script, scratch, environment(item.config), config.case_timeout)
    seconds, journal = time.perf_counter() - started, ran.journal

    print(ran.own_output + ran.later_output, end="")  # pytest shows it with a failure, and gives it to the reports.
    item.stash[OBSERVED_ELSEWHERE] = journal.observed
    findings = _findings(ran, (str(item.path), line), config, simulated=engine == "embedded")
    if engine != "embedded" and config.simulate and not (findings or journal.launches or ran.status):
        problem = "none of the script's launches was simulated, so races and undefined memory go unnoticed in it"
        findings = [Finding("unsupported.not-simulated", "warning", problem, str(item.path), line)]
    failed = ran.status != 0 or any(each.severity == "error" or config.strict_findings for each in findings)
    if ran.status is not None and ran.status >= 0 and (excuse := journal.excuse(ran.status, config.strict_findings)):
        pytest.xfail(excuse)

    platform = next(iter(journal.launches), config.platform)  # The script's own arguments have the last word.
    # A warning about a declaration, say, cannot have failed the script. It must not pass for the cause.
    harmless = [each for each in findings if not _may_fail(each, config)] if failed else []
    findings = [each for each in findings if each not in harmless]
    record = _record(item, replace(config, platform=platform, engine=engine), findings, seconds)
    record["device"] = f"embedded simulator of {arch_of(platform)}" if engine == "embedded" else where
    # The script does its own comparing. With the real toolchain it may launch in ways that we do not see.
    record["compared"] = int(bool(journal.launches) or (engine != "embedded" and not failed))
    record["notes"] = journal.notes
    item.config.stash[CASE_LOG].records.append(record)
    if failed:
        parts = [_describe_failure(ran, findings), render(harmless)]
        parts.insert(0 if journal.suspects and not findings else len(parts), journal.explanation)
        error = "\n".join(filter(None, parts))
        record["findings"] += journal.suspects
        command = _command(item.config, script, engine)
        record |= {"passed": False, "error": error, "replay": command}
        pytest.fail(f"{error}\nrerun: {command}", pytrace=False)


def _server(config: pytest.Config) -> ScriptServer:
    if _SERVER not in config.stash:
        config.stash[_SERVER] = ScriptServer()
        config.add_cleanup(config.stash[_SERVER].close)  # type: ignore[arg-type]
    return config.stash[_SERVER]


def _may_fail(finding: Finding, config: RunConfig) -> bool:
    """Undefined elements are only a warning, but they come back as NaN."""
    return finding.severity == "error" or config.strict_findings or finding.kind in UNDEFINED


def script_of(item: pytest.Item, arguments: Sequence[str], placed: RunConfig, device: int) -> Script:
    """The item's script with the run's options, for this test's platform. The engine stays as asked for."""
    given, accepting = options(item.config), item.config.stash[OBSERVERS].find(AcceptedFindings)
    listing = given.shown(accepting.path) if accepting and accepting.path else None
    runtime = None if placed.runtime == DEFAULT_RUNTIME else placed.runtime
    # The script's own arguments choose its card and its traces.
    left_out = {name: None for name, each in OPTIONS.items() if each.field and not each.run} | {"device": None}
    own = {"seed": placed.seed, "accepted": listing, "runtime": runtime, "platform": str(placed.platform)}
    filled = [each.replace("{platform}", placed.platform).replace("{device}", str(device)) for each in arguments]
    return Script(given.shown(item.path), filled, given.changed(left_out | own))


def _search_path(config: pytest.Config) -> list[str]:
    """A script imports what a test would, and from the working folder and the root of its project too."""
    folders = [*map(str, config.getini("pythonpath")), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    return list(dict.fromkeys(filter(None, [*folders, str(config.invocation_params.dir), str(config.rootpath)])))


def environment(config: pytest.Config) -> dict[str, str]:
    return {**os.environ, "PYTHONPATH": os.pathsep.join(_search_path(config))}


def _command(config: pytest.Config, script: Script, engine: str) -> str:
    """The command that runs the script again, outside pytest."""
    takes = ("any", "simulator") if engine == "embedded" else ("any",)
    left_out = [name for name, each in OPTIONS.items() if each.run not in takes or name == "findings-json"]
    flags = script.options.changed(dict.fromkeys(left_out)).words()
    folders = dict.fromkeys(script.options.shown(folder) for folder in _search_path(config))
    words = shlex.join([*flags, script.file, *script.arguments])
    return f"PYTHONPATH={shlex.quote(os.pathsep.join(folders))} pto-harness run {words}"


def _findings(ran: ScriptRun, main: Place, config: RunConfig, *, simulated: bool) -> list[Finding]:
    """The script's own, and one about the way it ended."""
    findings, status = ran.journal.findings, ran.status
    if status is None:
        place = next(((each.file, each.line) for each in findings if each.kind == "timeout" and each.file), main)
        problem = f"the script had not ended after {config.case_timeout:g} s"
        stopped = Finding("timeout.script", "error", problem, *place, cure="--case-timeout sets the limit")
        return [stopped, *(each for each in findings if each.kind != "timeout")]
    if status < 0:
        hint = ", which often means that memory ran out" * (status == -signal.SIGKILL)
        problem = f"the script was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
        return errors_first([*findings, Finding("crash.script-signal", "error", problem, *main)])
    if status == 0 and simulated and not ran.journal.launches and not findings:
        return [Finding("vacuous.no-launch", "warning", "the script launched no kernel", *main)]
    return findings


def _record(item: pytest.Item, config: RunConfig, findings: list[Finding], seconds: float) -> dict[str, Any]:
    """A case's record, for a script that passed."""
    result = RunResult(True, item.path.name, findings=findings, timings={"script": seconds})
    no_case: Any = None
    return CaseRun(no_case, config, result).record() | {"script": True, "kernel": item.path.stem}


def _describe_failure(ran: ScriptRun, findings: Sequence[Finding]) -> str:
    """Our findings come first: what the script says about its outputs is usually only their effect."""
    lines = [render(findings)] if findings else []
    has_error = any(each.severity == "error" for each in findings)
    if ran.status == 0:
        went_on = "The script caught this, or met it in another thread or process, and went on."
        lines.append(went_on if has_error else "Warnings fail under --strict-findings.")
    elif ran.status is not None and ran.status > 0 and not (has_error and ran.journal.raised_by_finding):
        last = ran.journal.raised or ran.own_output.strip().rpartition("\n")[2].strip()
        lines.append(f"The script ended with status {ran.status}" + (f": {last.splitlines()[0]}" if last else ""))
        if not findings:  # Then its own words are all that a report has.
            lines += ["Its output ends with:", *(f"    {line}" for line in ran.own_output.splitlines()[-_LINES_SHOWN:])]
    return "\n".join(lines)
