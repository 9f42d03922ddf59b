"""Checks that the simulator's shortcuts change no finding and no bit, on PyPTO's system tests or on any scripts.

    python conformance/shortcuts.py [--eager] suite PYPTO [--arch a5] [pytest arguments, but no -n]
    python conformance/shortcuts.py [--eager] scripts FILE... [-- SCRIPT ARGUMENTS]

Each run that may take batches, real or wide, is made a second time as under --no-shortcuts. Compared are the text of
the findings, the number of tasks, and the bytes and the undefined elements of each tensor that is written. Whether a
test or a script passes does not matter here. Exits with 1 if a run differs, or if no run had a batch.

With --eager, whatever can be batched is, even where that is slower.
"""

import argparse
import hashlib
import multiprocessing
import os
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np
from compare import run_suite

from harness import cli
from harness.card.memory import View
from harness.card.speculation import Speculation
from harness.core.finding import CaseError
from harness.sim import lockstep
from harness.sim import run as running
from harness.sim.lower import Lowered, Lowering


def digest(array):
    return None if array is None else hashlib.blake2b(np.ascontiguousarray(array).view(np.uint8)).hexdigest()


def summary(outcome):
    if isinstance(outcome, CaseError):
        return {"findings": list(map(str, outcome.findings))}
    views = [each for each in (*outcome.arguments, *outcome.returned) if isinstance(each, View) and each.buffer.history]
    found = {"findings": list(map(str, [*outcome.findings, *outcome.notes])), "tasks": outcome.tasks}
    for view in views:
        found[f"bits of {view.buffer.name}"] = digest(view.data)
        found[f"undefined elements of {view.buffer.name}"] = digest(view.origins())
    return found


def comparing(counts, report):
    """Patches the simulator, so that it counts its runs in `counts` and tells `report` of each difference."""
    run, commit = running.run_lowered, Speculation.commit

    def outcome_of(*arguments):
        try:
            return run(*arguments)
        except CaseError as error:
            return error

    def both_ways(lowered, arguments, options):
        if not lowered.batches:
            return run(lowered, arguments, options)
        kind, batches = "real" if options.precision is Lowered else "wide", counts["batches"]
        quick = outcome_of(lowered, arguments, options)
        if isinstance(quick, CaseError) and quick.findings[-1].code == "timeout.run":
            raise quick  # Such as a wide run that was started early, and then not needed.
        plain_code = options.precision(lowered.program, Lowering(cleared=options.cleared, shortcuts=False))
        plain_options = options.for_rerun(options.config.case_timeout * 10, control=None)  # The plain way is slower.
        first, second = summary(quick), summary(outcome_of(plain_code, arguments, plain_options))
        counts[f"{kind} runs"] += 1
        counts["runs with a batch"] += counts["batches"] > batches
        if differing := [key for key in first | second if first.get(key) != second.get(key)]:
            counts["runs that differ"] += 1
            report(f"a {kind} run of {lowered.program.name} at {lowered.program.entry.loc} differs in {differing}")
        if isinstance(quick, CaseError):
            raise quick
        return quick

    def counted(speculation):
        counts["batches"] += 1
        commit(speculation)

    mock.patch.object(running, "run_lowered", both_ways).start()
    mock.patch.object(Speculation, "commit", counted).start()


def run_script(script, arguments, results):
    """In a process of its own."""
    counts, differences = Counter(), []
    comparing(counts, differences.append)
    with tempfile.TemporaryDirectory() as scratch, open(os.devnull, "w") as nowhere:
        os.chdir(scratch)
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
        with suppress(SystemExit):
            cli.main(["run", "--engine", "embedded", "--seed", "0", str(script), *arguments])
    results.send((counts, differences))


def run_scripts(scripts, arguments, counts, differences):
    for script in scripts:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(
            target=run_script, args=(script.resolve(), arguments, theirs)
        )
        process.start()
        theirs.close()
        counted, found = ours.recv()
        process.join()
        print(f"{script}: {show(counted) or 'launched nothing'}", *found, sep="\n    ", flush=True)
        counts += counted
        differences += found


def show(counts):
    return ", ".join(f"{number} {what}" for what, number in sorted(counts.items()) if number)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--eager", action="store_true")
    commands = parser.add_subparsers(dest="command", required=True)
    suite = commands.add_parser("suite")
    suite.add_argument("checkout", type=Path, metavar="PYPTO")
    suite.add_argument("--arch", choices=["a2a3", "a5"], default="a2a3")
    commands.add_parser("scripts").add_argument("files", type=Path, nargs="+", metavar="FILE")
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    asked, others = parser.parse_known_args(sys.argv[1:split])
    counts, differences, arguments = Counter(), [], [*others, *sys.argv[split + 1 :]]
    sys.dont_write_bytecode = True
    if asked.eager:
        lockstep.COST_FACTOR = 0
    if asked.command == "suite":
        comparing(counts, differences.append)
        run_suite(asked.checkout.resolve(), asked.arch, arguments)
    else:
        run_scripts(asked.files, arguments, counts, differences)
    print(*differences, f"In all: {show(counts)}; {len(differences)} differences", sep="\n")
    return int(bool(differences) or not counts["batches"])


if __name__ == "__main__":
    sys.exit(main())
