"""The `pto-harness` command.

Each subcommand is a module, imported only when it is chosen, with `add_arguments(parser)` and `run(args) -> int`.
One that sets `TAKES_EXTRA` gets the arguments that it does not know as `args.extra`.
"""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version

from harness.core.finding import printable
from harness.core.names import choose

COMMANDS = {
    "check": "compile the kernels of tests and scripts, and launch none",
    "doctor": "list the engines, devices and tools found, and what to do about the rest",
    "new": "write a kernel, its golden and its cases, to start from",
    "nightly": "run every case and benchmark, and leave a report with history",
    "replay": "rerun a failed test on the inputs that it saved",
    "run": "run a PyPTO script, on the simulator unless the real toolchain is there",
    "stubs": "write type stubs, so that an editor knows the kernel language",
    "sweep": "try values for constants, and rank the variants by their estimated time",
}


class CommandError(Exception):
    """The command cannot do what it was asked. It says why, and ends with status 2."""


@contextmanager
def refusing(*kinds: type[Exception]) -> Iterator[None]:
    """In this block such an exception is the user's to mend, and needs no traceback."""
    try:
        yield
    except kinds as error:
        raise CommandError(error) from None


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    top = argparse.ArgumentParser(
        prog="pto-harness",
        description="Test accelerator kernels against torch goldens. Tests themselves are run by pytest.",
        epilog="commands:\n" + "\n".join(f"  {name:10}{text}" for name, text in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=f"%(prog)s {version('pto-harness')}")
    top.add_argument("command", metavar="COMMAND", help="see `pto-harness COMMAND --help`")
    try:
        name = choose("command", top.parse_args(words[:1] or ["--help"]).command, COMMANDS)
    except ValueError as error:
        top.error(str(error))
    command, description = import_module(f"{__name__}.{name}"), COMMANDS[name]
    parser = argparse.ArgumentParser(prog=f"pto-harness {name}", description=description, allow_abbrev=False)
    command.add_arguments(parser)
    if getattr(command, "TAKES_EXTRA", False):
        args, extra = parser.parse_known_args(words[1:])
        args.extra = extra
    else:
        args = parser.parse_args(words[1:])
    args.is_whole_process = argv is None  # Else the caller's interpreter lives on.
    try:
        return int(command.run(args))
    except CommandError as error:
        print(printable(f"pto-harness {name}: {error}"), file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
