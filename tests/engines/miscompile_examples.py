"""The reproducers of docs/miscompiles.md, each with the rewrite that the page calls safe."""

import ast
import re
import runpy
from pathlib import Path
from typing import NamedTuple

PAGE = (Path(__file__).parents[2] / "docs/miscompiles.md").read_text()
SCRIPT = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
_SECTION = r"^### `([^`]*)`.*?```python\n(.*?)```\s+It should print `(.*?)`, and (?:prints `(.*?)`)?"

REWRITES = {  # Pairs of a pattern and what replaces it.
    "miscompile.negative-index": [("d = i - 2", "d = pl.cast(i - 2, pl.INT32)")],
    "miscompile.floor-division": [(r"i - 1 \+ 4", "i + 3")],
    "miscompile.lost-jump": [(r"if i == 2:\n.*\n", "if i < 2:\n    ")],
    "miscompile.early-return": [(r"if i == 2:\n.*\n(.*)\n", r"if i < 2:\n    \1\n    ")],
    "miscompile.after-return": [(".*# <-", "")],
    "miscompile.orchestrator-while": [("while .*:", "for i in pl.range(2):")],
    "miscompile.jit-while": [("while .*:", "for i in pl.range(2):"), (".* i = .*", "")],
    "miscompile.nested-carry": [(r"row = row \+ 1|row = 0", "pass"), (r"\brow\b", "2 * i + j")],
    "miscompile.lost-store": [(r"add\(x, y\)", "add(x, y[:, :])")],
    "miscompile.shared-buffer": [("total = first", "total = pl.mul(first, 1.0)")],
    "miscompile.freed-buffer": [("( *)other = ", r"\1tile = pl.mul(tile, 1.0)\n\1other = ")],
    "miscompile.lost-copy": [("total = more", "total = pl.mul(more, 1.0)")],
    "miscompile.pipelined-store": [(r"pipeline\(4, stage=2\)", "range(4)")],
    "miscompile.pipelined-read": [(r"pipeline\(4, stage=2\)", "range(4)")],
}


class Example(NamedTuple):
    kernel: str
    right: list
    compiled: list | None  # None if it never ends.


EXAMPLES = {
    code: Example(kernel, ast.literal_eval(right), ast.literal_eval(compiled or "None"))
    for code, kernel, right, compiled in re.findall(_SECTION, PAGE, re.DOTALL | re.MULTILINE)
}


def rewritten(code):
    kernel = EXAMPLES[code].kernel
    for pattern, replacement in REWRITES[code]:
        kernel = re.sub(pattern, replacement, kernel)
    return kernel


def script_of(kernel):
    return SCRIPT.replace("# The kernel goes here.", kernel)


def run_script(kernel, folder):
    """What the script prints."""
    (file := folder / "reproducer.py").write_text(script_of(kernel))
    return runpy.run_path(str(file))["y"][:, 0].int().tolist()
