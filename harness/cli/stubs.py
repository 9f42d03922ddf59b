"""`pto-harness stubs [DIR]`: type stubs for `pypto`, for pyright and mypy."""

import argparse
from pathlib import Path

from harness.cli import refusing
from harness.standin.stubs import HEADER, stub_files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "default: typings, where pyright looks. For mypy, name it in MYPYPATH"
    parser.add_argument("folder", type=Path, nargs="?", default=Path("typings"), metavar="DIR", help=text)


def run(args: argparse.Namespace) -> int:
    files = {args.folder / name: text for name, text in stub_files().items()}
    with refusing(OSError):
        for path in files:
            if path.exists() and not path.read_text("utf-8-sig", "replace").startswith(HEADER):
                raise FileExistsError(f"{path} was not written by this command. Move it away, or name another folder")
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8", newline="\n")
    print(f"Wrote {len(files)} stubs under {args.folder / 'pypto'}")
    return 0
