"""Runs a program given as text, on seeded tensors that follow from its annotations.

`T` is a 16 by 32 FP32 tensor and `BIG` is 64 by 32. `KERNEL` and `AT` shorten the usual decorator and scope.
"""

import linecache
import re
import textwrap
from dataclasses import dataclass, field

import torch
from ir_verifier import verify

from harness import RunConfig, TensorSpec, standin
from harness.core.config import resolve_config
from harness.core.finding import CaseError
from harness.engines.embedded import EmbeddedEngine
from harness.language.entry import Front
from harness.language.parameters import annotation_of
from harness.language.source import parse

standin.install()

HEAD = """
T, BIG = pl.Tensor[[16, 32], pl.FP32], pl.Tensor[[64, 32], pl.FP32]
N = pl.Tensor[[32], pl.INT32]
KERNEL = pl.function(type=pl.FunctionType.InCore)
"""
KERNELS = """
@KERNEL
def copy(self, x: T, y: pl.Out[T]) -> T:
    return pl.store(pl.load(x, [0, 0], [16, 32]), [0, 0], y)  # copy
@KERNEL
def bump(self, y: pl.InOut[T]) -> T:
    return pl.store(pl.add(pl.load(y, [0, 0], [16, 32]), 1.0), [0, 0], y)  # bump
"""


@dataclass
class Ran:
    tensors: dict = field(default_factory=dict)  # Inputs as they were, and outputs as they are.
    findings: list = field(default_factory=list)
    compiled: object = None

    def __getitem__(self, name):
        assert not self.findings, self.text
        return self.tensors[name]

    @property
    def text(self):
        return "\n".join(map(str, self.findings))

    def clean(self):
        assert not self.findings, self.text
        return self

    def found(self, kind, *words, at=None, severity="error"):
        """There is a finding of this kind with all these words, on a line that ends in the comment `at`."""
        for finding in self.findings:
            line = linecache.getline(finding.file or "", finding.line or 0).rstrip()
            matches = (finding.kind, finding.severity) == (kind, severity) and all(w in finding.message for w in words)
            if matches and (at is None or line.endswith(f"# {at}")):
                return self
        raise AssertionError(f"no {severity} of kind {kind} with {words} at {at}:\n{self.text}")


def source_of(signature, body, *, kernels=None, decorator=""):
    """A jit function; or with `kernels`, which join `copy` and `bump`, a program."""
    body = textwrap.indent(textwrap.dedent(body), "    ").replace("with AT", "with pl.at(level=pl.Level.CORE_GROUP")
    if not re.search(r"(?m)^    return\b", body):  # The real compiler crashes on most blocks that end their function.
        body += f"\n    return {signature.partition(':')[0]}"
    if kernels is None:
        return f"{HEAD}\n@pl.jit({decorator})\ndef main({signature}):\n{body}\n"
    entry = f"@pl.function(type=pl.FunctionType.Orchestration, {decorator})\ndef main(self, {signature}):\n{body}\n"
    return f"{HEAD}\n@pl.program\nclass P:\n" + textwrap.indent(
        KERNELS + textwrap.dedent(kernels) + "\n" + entry, "    "
    )


def simulate(signature, body, *, kernels=None, decorator="", given=None, **settings):
    return run_program(parse(source_of(signature, body, kernels=kernels, decorator=decorator)), given, **settings)


def run_program(program, given=None, **settings):
    """Every tensor is compared, so whatever is left undefined is a finding."""
    entry, tensors, generator = Front(program).entry, {}, torch.Generator().manual_seed(0)
    for name in entry.signature.parameters:
        declared = annotation_of(entry, name)
        value = (given or {}).get(name)
        if not isinstance(value, torch.Tensor):
            noise = torch.randn(declared.shape, generator=generator)
            value = (noise if value is None else torch.full_like(noise, value)).to(declared.dtype.torch_dtype)
        tensors[name] = value
    specs = [
        TensorSpec(name, list(value.shape), value.dtype, is_output=True).resolved() for name, value in tensors.items()
    ]
    try:
        compiled = EmbeddedEngine().compile(program, specs, [], resolve_config(RunConfig(**settings)))
    except CaseError as error:
        return Ran(tensors, error.findings)
    verify(compiled.program)
    return execute(compiled, tensors)


def execute(compiled, tensors):
    try:
        done = compiled.execute(tensors)
    except CaseError as error:
        return Ran(tensors, error.findings, compiled)
    undefined = [finding for each in done.undefined.values() for finding in each.explain(each.mask)]
    found = [*compiled.findings, *done.findings, *undefined]
    # These tests are of what a program means. For what PyPTO makes of it, see engines/test_miscompiles_page.py.
    return Ran(done.outputs, [each for each in found if each.kind != "miscompile"], compiled)
