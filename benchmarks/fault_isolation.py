"""One fault costs one case: plant crashes, hangs and killed workers among sound cases, and count the results.

    python benchmarks/fault_isolation.py [--cases 1000] [--workers 2]

Each run must give every case exactly one result in the terminal, in JUnit and in Allure, and fail only the planted
ones. The baseline is the same number of sound cases.
"""

import argparse
import json
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

TIMEOUT = 2
WORDS = {"segfault": "[crash]", "killed": "[crash]", "hang": "[timeout]", "xdist_killed": "crashed"}
CASE = re.compile(r"\d{4}-[a-z_]+")


class Run:
    """A pytest run in the background, on device 0 of `cpu`. Runs in one folder compete for that device."""

    def __init__(self, folder: Path, name: str, plan: list[str], workers: int, runs: int = 1) -> None:
        self.home, self.plan = folder / name, plan
        self.home.mkdir(parents=True)
        shutil.copy(Path(__file__).with_name("fault_suite.py"), self.home / "test_planted.py")
        environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")} | {
            "FAULT_SUITE_FOLDER": str(folder),
            "FAULT_SUITE_PLAN": ",".join(plan),
            "FAULT_SUITE_RUN": name,
            "FAULT_SUITE_RUNS": str(runs),
            "PTO_HARNESS_LOCK_DIR": str(folder / "locks"),
        }
        options = f"-v -n {workers} --platform cpu --device 0 --case-timeout {TIMEOUT}"
        reports = "--junitxml junit.xml --alluredir allure --clean-alluredir"
        command = [sys.executable, "-m", "pytest", *options.split(), *reports.split()]
        with (self.home / "terminal").open("w") as terminal:
            self.process = subprocess.Popen(command, cwd=self.home, env=environment, stdout=terminal, stderr=terminal)

    def results(self) -> dict[str, list[tuple[str, bool, str | None]]]:
        """For each report, its results: the case, whether it passed, and the message if that report has one."""
        lines = (self.home / "terminal").read_text().partition("= FAILURES =")[0].splitlines()
        verdicts = [(CASE.search(line), re.search(r"\b(PASSED|FAILED|ERROR|SKIPPED)\b", line)) for line in lines]
        junit = [
            (case.get("name", ""), [child for child in case if child.tag in ("failure", "error", "skipped")])
            for case in ElementTree.parse(self.home / "junit.xml").iter("testcase")
        ]
        allure = [json.loads(file.read_text()) for file in (self.home / "allure").glob("*-result.json")]
        return {
            "terminal": [(case[0], word[0] == "PASSED", None) for case, word in verdicts if case and word],
            "JUnit": [(name, not bad, "".join(f"{e.get('message')}{e.text}" for e in bad)) for name, bad in junit],
            "Allure": [
                (result["name"], result["status"] == "passed", result.get("statusDetails", {}).get("message", ""))
                for result in allure
            ],
        }

    def problems(self) -> list[str]:
        """Wait for the end, and list whatever is not as planned."""
        status = self.process.wait()
        planned = {f"{number:04}-{fault}": fault for number, fault in enumerate(self.plan)}
        found = [] if status == int(set(self.plan) != {"sound"}) else [f"exit status {status}"]
        for report, results in self.results().items():
            counts = Counter(name for name, _, _ in results)
            found += [f"{report}: {counts[name]} results for {name}" for name in planned if counts[name] != 1]
            for name, passed, message in results:
                fault = planned.get(name)
                if fault is None or passed != (fault == "sound"):
                    found.append(f"{report}: {name} {'passed' if passed else 'failed'}: {message}")
                elif message is not None and WORDS.get(fault, "") not in message:
                    found.append(f"{report}: {name} failed for another reason: {message}")
        return found


def make_plan(cases: int, xdist: bool) -> list[str]:
    shares = {"segfault": 0.02, "killed": 0.02, "hang": 0.01, "xdist_killed": 0.01 * xdist}
    plan = [fault for fault, share in shares.items() for _ in range(round(cases * share))]
    plan += ["sound"] * (cases - len(plan))
    random.Random(0).shuffle(plan)
    return plan


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    problems = []
    for workers in (0, args.workers):
        seconds = []
        for plan in (["sound"] * args.cases, make_plan(args.cases, xdist=workers > 0)):
            with tempfile.TemporaryDirectory() as folder:
                began = time.perf_counter()
                run = Run(Path(folder), "run", plan, workers)
                run.process.wait()
                seconds.append(time.perf_counter() - began)
                problems += (found := run.problems())
                counts = ", ".join(f"{len(results)} in {report}" for report, results in run.results().items())
            print(f"-n {workers}: {dict(Counter(plan))}: {counts}; {len(found)} problems; {seconds[-1]:.1f} s")
        print(f"-n {workers}: with faults, {seconds[1] / seconds[0]:.1f} times the sound run")
    print(*problems[:20], sep="\n")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
