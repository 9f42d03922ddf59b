"""Builds and runs small programs for several cards."""

import linecache
import re
import textwrap
from typing import NamedTuple

import torch
from ir_verifier import verify

from harness import DataType, DistributedConfig, RunConfig, TensorSpec
from harness.core.finding import CaseError
from harness.engines.embedded import EmbeddedEngine
from harness.language.source import parse

X = torch.randint(-8, 9, (8, 4, 16), generator=torch.Generator().manual_seed(0)).float()  # By rank.
ARGUMENTS = "x, out, data, more, cells, counts"
TO_EACH = "self.card(x[r], out[r], WINDOWS, device=r)"

_HEAD = """
import pypto.language.distributed as pld
ADD, SET, GE, EQ = pld.NotifyOp.AtomicAdd, pld.NotifyOp.Set, pld.WaitCmp.Ge, pld.WaitCmp.Eq
N = {ranks}
Rows = pl.Tensor[[4, 16], pl.FP32]
Window = pl.InOut[pld.DistributedTensor[[4, 16], pl.FP32]]
Cells = pl.InOut[pld.DistributedTensor[{cells}, pl.INT32]]
Counts = pl.InOut[pld.DistributedTensor[[N, 1], pl.INT32]]
@pl.program
class P:
"""
_BUFFERS = """
data_bytes = pld.alloc_window_buffer([4, 16], dtype=pl.FP32)
more_bytes = pld.alloc_window_buffer(4 * 16 * pl.FP32.get_byte())
cells_bytes = pld.alloc_window_buffer({cells}, dtype=pl.INT32)
counts_bytes = pld.alloc_window_buffer([N, 1], dtype=pl.INT32)
"""
_WINDOWS = (
    "pld.window(data_bytes, [4, 16], dtype=pl.FP32), pld.window(more_bytes, [4, 16], dtype=pl.FP32), "
    "pld.window(cells_bytes, {cells}, dtype=pl.INT32), pld.window(counts_bytes, [N, 1], dtype=pl.INT32)"
)
_PLACE = """
context = pld.get_comm_ctx(data)
me = pl.cast(pld.rank(context), pl.INDEX)
ahead = (me + 1) % pl.cast(pld.nranks(context), pl.INDEX)
"""
_KERNEL = re.compile(r"^(( *)(?:with|for \w+ in) pl\.(?:at|spmd)\(.*:\n)((?:\2 +.*\n)+)", re.MULTILINE)


def _text(*parts, indent=""):
    return "".join(textwrap.indent(textwrap.dedent(part).strip("\n").rstrip(), indent) + "\n" for part in parts)


def _with_place(block):
    head, indent, body = block.groups()
    return head + (_text(_PLACE, indent=indent + "    ") if re.search(r"\b(me|ahead)\b", body) else "") + body


def on_card(name, *body, kind="Orchestration"):
    """A function with the usual parameters. Its kernels know `me`, and the rank `ahead` of it."""
    parameters = "x: Rows, out: pl.Out[Rows], data: Window, more: Window, cells: Cells, counts: Counts"
    head = f"@pl.function(type=pl.FunctionType.{kind})\ndef {name}(self, {parameters}):\n"
    text = _text(_PLACE, *body) if kind == "InCore" else _KERNEL.sub(_with_place, _text(*body))
    if kind == "Orchestration" and not re.search(r"(?m)^(return\b|self\.)", text):  # A bare call makes `out` stale.
        text += "return out\n"
    return head + textwrap.indent(text, "    ")


def program(*functions, host=f"for r in pl.range(pld.world_size()):\n    {TO_EACH}", ranks=2, cells="[N, 1]"):
    """In `host`, the word WINDOWS stands for the four that a function takes."""
    host = host.replace("WINDOWS", _WINDOWS.format(cells=cells))
    stacked = "pl.Tensor[[N, 4, 16], pl.FP32]"
    head = "@pl.function(level=pl.Level.HOST, role=pl.Role.Orchestrator)\n"
    head += f"def host(self, x: {stacked}, out: pl.Out[{stacked}]):\n"
    methods = _text(*functions, head + _text(_BUFFERS.format(cells=cells), host, indent="    "), indent="    ")
    return parse(_HEAD.format(ranks=ranks, cells=cells) + methods)


class Got(NamedTuple):
    findings: list
    out: torch.Tensor | None = None

    @property
    def text(self):
        return "\n".join(map(str, self.findings))

    def gives(self, expected):
        assert not self.findings, self.text
        assert torch.equal(self.out, expected.expand_as(self.out))

    def finds(self, kind, line, *words):
        """Only findings of this kind, the first at a line that holds `line`."""
        assert {finding.kind for finding in self.findings} == {kind}, self.text
        assert line in linecache.getline(self.findings[0].file, self.findings[0].line), self.text
        assert all(each in self.text for each in words), self.text


def on(ranks, arch="a2a3"):
    return RunConfig(platform=f"{arch}sim", distributed_config=DistributedConfig(list(range(ranks))))


def _merged(findings):
    """Without the warning that a form may not be on upstream's main branch."""
    return [each for each in findings if each.code != "syntax.unmerged"]


def launch(*functions, ranks=2, then=None, arch="a2a3", **options):
    specs = [TensorSpec(name, [ranks, 4, 16], DataType.FP32, is_output=name == "out") for name in ("x", "out")]
    try:
        compiled = EmbeddedEngine().compile(program(*functions, ranks=ranks, **options), specs, [], on(ranks, arch))
        verify(compiled.program)
        done = compiled.execute({"x": X[:ranks], "out": torch.zeros(ranks, 4, 16)})
    except CaseError as error:
        return Got(_merged(error.findings))
    if then:
        then(compiled.program, done)
    undefined = [each for found in done.undefined.values() for each in found.explain(found.mask)]
    return Got(_merged([*compiled.findings, *done.findings, *undefined]), done.outputs["out"])


def kernel(*body, **options):
    """Each rank runs `body` as its one kernel."""
    return launch(on_card("work", *body, kind="InCore"), on_card("card", f"self.work({ARGUMENTS})"), **options)


def copy(source, target):
    return f"pl.store(pl.load({source}, [0, 0], [4, 16]), [0, 0], {target})"
