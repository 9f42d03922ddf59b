"""`pto-harness run FILE [ARGS]`: an ordinary PyPTO script, outside pytest."""

import argparse
import os
import pdb
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from harness import engines
from harness.cli import refusing
from harness.core import accepted
from harness.core.finding import CaseError, printable, render
from harness.core.names import choose
from harness.core.platforms import ALL_PLATFORM_IDS
from harness.core.versions import version_of
from harness.debug.postmortem import announcement, at_hand
from harness.engines.progress import Ticker, whereabouts
from harness.report.facts import Facts
from harness.session import Observers
from harness.session.options import OPTIONS, Options, read_ini
from harness.session.script import Script, ScriptJournal, ScriptProcess

# Where an option means something else than it does to pytest.
_HELP = {
    "platform": f"{', '.join(ALL_PLATFORM_IDS)} ({OPTIONS['platform'].default})",
    "seed": "seed torch, NumPy and Python before the script starts",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.epilog = "%(prog)s [options] FILE [ARGS]", "Options after FILE are the script's."
    for name, option in OPTIONS.items():
        if option.run:
            declared = option.declaration()
            declared["help"] = _HELP.get(name, declared["help"])
            parser.add_argument(f"--{name}", dest=name, **declared)
    parser.add_argument("--pdb", action="store_true", help="if the script fails, stop in the debugger")
    # One argument for both, as argparse would drop a `--` between two.
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="FILE [ARGS]", help="the script, and its arguments")


def _read_script(args: argparse.Namespace) -> Script:
    """Raises ValueError if the command is wrong."""
    words = args.words[1:] if args.words[:1] == ["--"] else args.words
    if not words:
        raise ValueError("name the script to run")
    if not Path(words[0]).is_file():
        raise ValueError(f"there is no file {words[0]!r}")
    options = Options.read(vars(args), read_ini(Path.cwd()), Path.cwd(), Path.cwd())
    options.run_config(choose("PyPTO platform", options["platform"], ALL_PLATFORM_IDS))
    idle = [name for name in OPTIONS if OPTIONS[name].run == "simulator" and vars(args)[name] is not None]
    if engines.choose_engine(options["engine"], options["platform"]) == "pypto" and idle:
        raise ValueError(
            f"the real toolchain obeys only the script's own RunConfig, so --{idle[0]} would have no effect. "
            "Leave it out, or use --engine embedded"
        )
    return Script(words[0], words[1:], options)


def run(args: argparse.Namespace) -> int:
    with refusing(ValueError, OSError):
        script = _read_script(args)
        version = version_of(script.options["pypto-version"]).name
        observers = Observers(script.options)
        observers.prepare()
    print(f"pto-harness: engine {_engine(script.options)}, PyPTO {version}", file=sys.stderr)
    # Not a TemporaryDirectory, which the exit handlers of the script or of its forks would remove too soon.
    folder, stderr = Path(tempfile.mkdtemp(prefix="pto-harness-")), sys.stderr
    process = ScriptProcess(script, folder, observers)
    with ExitStack() as stack:
        stack.callback(lambda: shutil.rmtree(folder, ignore_errors=True) if process.is_main else None)
        script.save(folder)
        for context in observers.watching(), process.in_force(), process.as_main():
            stack.enter_context(context)
        stack.enter_context(closing(Ticker())).start(_show_progress)
        status = process.run()
        process.end(whole_interpreter=args.is_whole_process)
        if not process.is_main:
            return status
        status, lines = _conclude(process, status)
        with suppress(ValueError, OSError, AttributeError):
            sys.stdout.flush()
        try:
            print(*lines, sep="\n", end="\n" * bool(lines), file=stderr)
        except ValueError:  # The script has closed the stream, or detached its buffer.
            with suppress(OSError):
                os.write(2, "".join(f"{line}\n" for line in lines).encode(errors="backslashreplace"))
        if process.failure and args.pdb:
            _post_mortem(process, process.failure)
    return status


def _engine(options: Options) -> str:
    if not engines.uses_standin(options["engine"]):
        return "pypto"
    unless = "" if "platform" in options.given else ", unless the script asks for another"
    return f"embedded, platform {options['platform']} (simulated){unless}"


def _show_progress(seconds: float) -> None:
    if doing := whereabouts():
        print(f"pto-harness: {seconds:.0f} s into the script, {doing}", file=sys.stderr)


def _conclude(process: ScriptProcess, status: int) -> tuple[int, list[str]]:
    """The exit status, and the last lines that the user sees."""
    script, observers, journal = process.script, process.observers, ScriptJournal.read(process.folder)
    strict = script.options["strict-findings"]
    excuse = journal.excuse(status, strict)
    lines = [f"pto-harness: {line}" for line in _about_findings(process, status, journal, excuse)]
    if not (status or excuse) and any(each.severity == "error" or strict for each in journal.findings):
        status = 1
    test = Facts(script.file, of_calls=journal.suspects, outcome="failed" if status else "passed")
    observers.merge(test, journal.observed)
    for said in observers.finish(interrupted=False, verbose=False):
        lines += [said.title, *said.lines] if said.lines else []
        lines += [f"pto-harness run: {error}" for error in [*said.errors, *said.usage_errors]]
        status = 2 if said.usage_errors else status or int(bool(said.errors))
    return status, list(map(printable, lines))


def _about_findings(process: ScriptProcess, status: int, journal: ScriptJournal, excuse: str | None) -> Iterator[str]:
    """A script's own complaint about NaN may be far from the warning behind it."""
    if journal.launches:
        counts = (f"{n} launch{'es' * (n != 1)} on {platform}" for platform, n in journal.launches.items())
        yield f"simulated {', '.join(counts)}"
    shown = process.failure.findings if isinstance(process.failure, CaseError) else []  # With the traceback.
    strict = process.script.options["strict-findings"]
    causes = [
        each
        for each in journal.findings
        if each.severity == "error" or strict or (status and each.kind in accepted.UNDEFINED)
    ]
    if causes := [each for each in causes if each not in shown]:
        head = "the script failed after these findings" if status else "the script went on after these findings"
        yield f"{head}{'' if status or excuse else ', which fail it'}:\n{render(causes)}"
    yield from (f"note: {note}" for note in journal.notes)
    if journal.explanation:
        yield journal.explanation
    if status and excuse:
        yield "only accepted findings failed it, but they leave no result. pytest reports that as xfailed"


def _post_mortem(process: ScriptProcess, error: BaseException) -> None:
    if names := process.recent.last_tensors():
        print(announcement(names))
    with at_hand(names):
        pdb.post_mortem(error.__traceback__)
