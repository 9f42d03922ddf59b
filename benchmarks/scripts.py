"""The time of simulating a folder of PyPTO scripts, against their own goldens or against another checkout.

    python -m benchmarks.scripts FOLDER --golden MODULE:FUNCTION [--only TEXT] [--skip TEXT] [--rounds N]
                                 [--against CHECKOUT] [--no-goldens] [--memory] [-- SCRIPT ARGUMENTS]

Each script with a main block runs in a process of its own, with FOLDER on its import path and every check on.
FUNCTION is the one through which the scripts compute their goldens; with --no-goldens it gives None instead. A launch
is timed from the caller's tensors to the results being back in them. It is made N times on the same tensors, and the
median counts. Only launches that run to their end count. Both sides get all cores, or `OMP_NUM_THREADS`.

With --against, each script also runs under the `.venv` of that checkout, just before it runs here. A short
launch is at the mercy of its process, so that pair of runs is repeated until they have launched for 0.2 s, or 31 times.
The median run of each side then counts.

With --memory, launches are traced and not timed. The figure is the launch's arguments and the peak of what it
allocates, over its arguments and the tensors that the program creates.
"""

import argparse
import json
import math
import os
import pkgutil
import statistics
import sys
import tempfile
import time
import tracemalloc
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from subprocess import PIPE, Popen

MIB = 1 << 20
ENOUGH_SECONDS, MOST_RUNS = 0.2, 31
CLOCKS = {"": time.perf_counter, " CPU": time.process_time}


def replace(target, wrap):
    """`target` is MODULE:NAME, or MODULE:CLASS.NAME."""
    module, _, path = target.partition(":")
    parent, _, name = path.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{parent}")
    setattr(owner, name, wrap(getattr(owner, name)))


def timed(totals, key, rounds=1, before=lambda *args: lambda: args):
    """`before` takes the arguments, and gives a function that puts them back as they were."""

    def wrap(function):
        def call(*args, **kwargs):
            restore, samples = before(*args), []
            for _ in range(rounds):
                args = restore()
                started = {name: clock() for name, clock in CLOCKS.items()}
                result = function(*args, **kwargs)
                samples.append({name: clock() - started[name] for name, clock in CLOCKS.items()})
            for name in CLOCKS:
                totals[key + name] += statistics.median(sample[name] for sample in samples)
            return result

        return call

    return wrap


def as_first_launch(executable, values, *others):
    """Each round gets newly lowered code, and the tensors as they were."""
    program = executable.program
    written = [value for param, value in zip(program.entry.params, values, strict=True) if param.var in program.written]
    saved = [value.clone() for value in written]

    def restore():
        for value, before in zip(written, saved, strict=True):
            value.copy_(before)
        return type(executable)(program), values, *others

    return restore


def trace_memory(totals):
    created = Counter()

    def counting(allocate):
        def call(machine, slot, owner, node, dtype, origin, shape):
            created["bytes"] += math.prod(shape) * dtype.itemsize
            return allocate(machine, slot, owner, node, dtype, origin, shape)

        return call

    def tracing(launch):
        def call(executable, values, *args):
            given = sum(getattr(value, "nbytes", 0) for value in values)
            created.clear()
            tracemalloc.start()
            launch(executable, values, *args)
            peak, tensors = given + tracemalloc.get_traced_memory()[1], given + created["bytes"]
            tracemalloc.stop()
            if peak / tensors > totals["memory"]:
                totals["memory"], totals["tensors"] = peak / tensors, tensors

        return call

    replace("harness.card.machine:Machine.allocate", counting)
    replace("harness.standin.launch:launch", tracing)


def measure(args, script):
    """In the script's own process."""
    from harness import cli

    totals = Counter()
    replace(args.golden, (lambda _: lambda *_, **__: None) if args.no_goldens else timed(totals, "golden"))
    replace("harness.standin.compiled:CompiledProgram.__init__", timed(totals, "compile"))
    if args.memory:
        trace_memory(totals)
    replace("harness.standin.launch:launch", timed(totals, "launch", args.rounds, as_first_launch))
    cli.main(["run", "--engine", "embedded", "--seed", "0", script, *args.arguments])
    return totals


def serve(args):
    """Forks for each script that it is told of, so that the imports are paid once, and answers with a line."""
    from harness import standin

    sys.path.insert(0, str(args.folder))
    standin.install()
    pkgutil.resolve_name("harness.standin.launch")
    for line in sys.stdin:
        with tempfile.TemporaryDirectory() as scratch:
            result = Path(scratch, "result.json")
            if not os.fork():
                try:
                    os.chdir(scratch)
                    for descriptor in range(3):
                        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
                    result.write_text(json.dumps(measure(args, line.strip())))
                finally:
                    os._exit(0)
            os.wait()
            print(result.read_text() if result.exists() else "{}", flush=True)


def run_in(server, script):
    print(script, file=server.stdin, flush=True)
    return Counter(json.loads(server.stdout.readline()))


def median_of(runs):
    return Counter({key: statistics.median(each[key] for each in runs) for key in runs[0]})


def results(args):
    """For each script: its totals in the other checkout if there is one, and then those here."""
    pythons = [*([args.against / ".venv/bin/python"] if args.against else []), sys.executable]
    with ExitStack() as stack:
        servers = [
            stack.enter_context(
                Popen([python, "-B", __file__, "--serve", *sys.argv[1:]], stdin=PIPE, stdout=PIPE, text=True)
            )
            for python in pythons
        ]
        for script in sorted(args.folder.rglob("*.py")):
            name = str(script.relative_to(args.folder))
            if args.only and not any(word in name for word in args.only):
                continue
            if "__main__" not in (text := script.read_text()) or any(word in text for word in args.skip):
                continue
            runs = [[run_in(server, script)] for server in servers]
            if not all(side[0]["launch"] for side in runs):
                print(f"{name}: left out, as no launch ran to its end", flush=True)
                continue
            seconds = sum(side[0]["launch"] for side in runs)
            for _ in range(min(int(ENOUGH_SECONDS / seconds), MOST_RUNS - 1) if args.against else 0):
                for server, side in zip(servers, runs, strict=True):
                    side.append(run_in(server, script))
            yield name, median_of(runs[0]), median_of(runs[-1])


def report_memory(args):
    ratios = []
    for name, _, each in results(args):
        ratios.append(each["memory"])
        print(f"{name}: {each['memory']:.2f} times its {each['tensors'] / MIB:.1f} MiB of tensors", flush=True)
    print(f"{len(ratios)} scripts: the median ratio is {statistics.median(ratios):.2f}, the largest {max(ratios):.2f}")


def report_time(args):
    total, other, ratios = Counter(), Counter(), []
    for name, there, here in results(args):
        total, other = total + here, other + there
        ratios.append(there["launch"] / here["launch"])
        against = f", {ratios[-1]:.2f} times as fast as there ({there['launch']:.5f} s)" * bool(args.against)
        golden = f", golden {here['golden']:.2f} s" * bool(here["golden"])
        print(f"{name}: launch {here['launch']:.5f} s{against}{golden}", flush=True)
    if not ratios:
        raise SystemExit("no script launched anything")
    for clock in CLOCKS:
        launch, golden, compiling = (total[key + clock] for key in ("launch", "golden", "compile"))
        print(f"{len(ratios)} scripts in all{clock}: launches {launch:.1f} s, compiles {compiling:.1f} s")
        if golden:
            print(f"    the goldens take {golden:.1f} s, and the launches {launch / golden:.2f} times that")
        if args.against:
            there = other["launch" + clock]
            print(f"    there: launches {there:.1f} s, compiles {other['compile' + clock]:.1f} s")
            print(f"    the launches here are {there / launch:.2f} times as fast")
    if args.against:
        print(f"the median script's are {statistics.median(ratios):.2f} times as fast, and the least {min(ratios):.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--golden", required=True, metavar="MODULE:FUNCTION")
    parser.add_argument("--only", action="append", default=[], metavar="TEXT", help="scripts whose path has this")
    parser.add_argument("--skip", action="append", default=[], metavar="TEXT", help="scripts whose source has this")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--no-goldens", action="store_true")
    parser.add_argument("--memory", action="store_true")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    args = parser.parse_args(sys.argv[1:split], argparse.Namespace(arguments=sys.argv[split + 1 :]))
    if args.memory:
        args.rounds, args.against = 1, None
    (serve if args.serve else report_memory if args.memory else report_time)(args)


if __name__ == "__main__":
    main()
