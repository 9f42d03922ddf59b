"""Our part of an Allure results folder: identity, labels and steps of a result, categories, and the environment."""

from __future__ import annotations

import json
import re
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import sha256
from pathlib import Path, PurePosixPath
from uuid import uuid4

from allure_commons.logger import AllureFileLogger
from allure_commons.model2 import Label, Parameter, StatusDetails, TestResult, TestStepResult

from harness.core.finding import printable
from harness.report.facts import CATEGORIES, NO_VERDICT, Facts, verdict_facts

RUN_FAULT = "run"  # Marks a result that stands for the run as a whole, as a finding's kind marks a test's.


def amend(result: TestResult, facts: Facts, steps: Iterable[TestStepResult] = ()) -> None:
    """Complete a result that allure-pytest is about to write."""
    # Allure follows a test through history by its parameters' `repr`, which may change between runs or collide.
    for parameter in result.parameters:
        parameter.excluded = True
    result.fullName = printable(facts.nodeid)
    result.historyId = result.testCaseId = sha256(printable(facts.key).encode()).hexdigest()[:32]
    shown = [
        (name, ", ".join(facts.values(name)))
        for name in ("platform", "engine", "pypto", "runtime", "device", "host", "seed")
    ]
    shown += [(name, printable(value)) for record in facts.records[-1:] for name, value in verdict_facts(record)]
    taken = {parameter.name for parameter in result.parameters}
    result.parameters += [Parameter(name, value, excluded=True) for name, value in shown if value and name not in taken]

    labels = facts.labels()
    # These two make the overview's "Features by stories": what ran on what.
    target = " on ".join(filter(None, [", ".join(facts.values(name)) for name in ("engine", "platform")]))
    grouping = [("epic", target), *(("feature", kernel) for kernel in facts.values("kernel"))]
    users = {label.name for label in result.labels}
    labels += [(name, value) for name, value in grouping if value and name not in users]
    result.labels += [Label(name, printable(value)) for name, value in labels]
    result.steps = sorted([*result.steps, *steps], key=lambda step: step.start)

    if result.status in ("failed", "broken") and (kind := facts.kind()):
        own = result.statusDetails or StatusDetails()
        result.status = "broken" if kind in NO_VERDICT else result.status
        # A message's first word chooses its category, and an error's headline starts with that word already.
        mark = "" if facts.findings()[0]["severity"] == "error" else f"[{kind}]\n"
        # Allure prints each message whole in its list of categories, so the details go to the trace.
        result.statusDetails = StatusDetails(message=mark + facts.brief(), trace=own.trace)
    if details := result.statusDetails:
        details.message, details.trace = printable(details.message or ""), printable(details.trace or "")


def phase_steps(
    started: Mapping[str, float], timings: Mapping[str, float], faulty: Mapping[str, str]
) -> list[TestStepResult]:
    """One step a phase. `started` is by the wall clock, and `faulty` has the status of those that did not pass."""
    steps, end = [], 0.0
    for phase, seconds in timings.items():
        start = max(
            started.get(phase, started.get("compare", end)), end
        )  # Deriving the tolerance is part of comparing.
        end = start + seconds
        steps.append(TestStepResult(phase, faulty.get(phase, "passed"), start=int(start * 1e3), stop=int(end * 1e3)))
    return steps


def write_fault(folder: Path, facts: Facts, kind: str | None, message: str) -> None:
    """Write the result of something that allure-pytest never saw end: a dead worker's test, a module, the run."""
    file, *names = facts.nodeid.partition("[")[0].split("::", 1 if kind == RUN_FAULT else -1)
    path, now = PurePosixPath(file), int(time.time() * 1e3)
    result = TestResult(uuid=str(uuid4()), status="broken", start=now, stop=now)
    result.name = printable(facts.nodeid[len("::".join([file, *names[:-1]])) + 2 :] if names else facts.nodeid)
    suites = {"parentSuite": ".".join(path.parent.parts), "suite": path.stem, "subSuite": " > ".join(names[:-1])}
    result.labels = [
        Label(name, value) for name, value in (suites | {"host": facts.planned.get("host")}).items() if value
    ]
    amend(result, facts)
    head = f"[{kind}] {message}" if kind else message
    result.status = "broken"
    result.statusDetails = StatusDetails(message=printable(f"{head}\n\n{facts.explanation()}".strip()))
    AllureFileLogger(folder).report_result(result)  # type: ignore[no-untyped-call]


def write_categories(folder: Path) -> None:
    """Ours, and those of a file that the user put there. A file that is no list of categories is left as it is."""
    path, names = folder / "categories.json", dict([*CATEGORIES.items(), (RUN_FAULT, "The run as a whole")])
    rules = [
        {"name": name, "matchedStatuses": ["failed", "broken"], "messageRegex": rf"^\[{kind}\][\s\S]*"}
        for kind, name in names.items()
    ]
    try:
        rules += [rule for rule in json.loads(path.read_bytes()) if rule["name"] not in names.values()]
    except FileNotFoundError:
        pass
    except (ValueError, LookupError, TypeError) as error:
        print(f"pto-harness: our categories were not added to {path}, which cannot be read: {error!r}", file=sys.stderr)
        return
    path.write_text(json.dumps(rules, indent=1))


def write_environment(folder: Path, rows: Mapping[str, str]) -> None:
    """Put `rows` first, and keep the file's other rows."""
    path = folder / "environment.properties"
    keys = [_property(name).replace(" ", "\\ ") for name in rows]
    lines = [f"{key}={_property(value)}" for key, value in zip(keys, rows.values(), strict=True) if value]
    with suppress(FileNotFoundError):
        earlier = path.read_text(encoding="utf-8-sig", errors="surrogateescape")  # Java's own encoding is Latin-1.
        lines += [line for line in earlier.splitlines() if line.partition("=")[0] not in keys]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8", errors="surrogateescape")


def _property(text: str) -> str:
    """Escaped for a Java properties file."""
    return re.sub(r"[\\\n\r\u0085\u2028\u2029=:]|^[\s#!]", lambda found: f"\\u{ord(found[0]):04x}", printable(text))
