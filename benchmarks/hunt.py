"""Runs generated kernels on our simulator and on PyPTO's, and reports each that gives another result there.

python -m benchmarks.hunt [--first 0] [--scalars 100] [--orchestrator 50] [--tiles 25] [--tensors 25] [--whole 2]
                          [--columns 0]

It needs the real toolchain. The exit status is 1 if a kernel that we pass with no finding differs.
"""

import argparse
import runpy
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import pypto
import torch

from benchmarks.generated import FAMILIES, Generated, generate, module_text, share_of, tensors
from harness import DataType, RunConfig, TensorSpec, engines
from harness.core.config import resolve_config
from harness.core.finding import CaseError, Finding
from harness.engines.toolchain.counterparts import counterpart_of

Results = dict[str, torch.Tensor]
Outcome = tuple[Results | None, list[Finding]]  # No results if it failed.
MISSED = "DIFFERS, and we pass it"


def launch(kernels: Sequence[Generated], config: RunConfig) -> Outcome:
    given = tensors(kernels[0].family)
    specs = [
        TensorSpec(name, list(each.shape), DataType.from_torch(each.dtype), is_output=name not in "nxp")
        for name, each in given.items()
    ]
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "generated.py")).write_text(module_text(kernels))
        program = runpy.run_path(str(file))["program"]
        try:
            engine = engines.load(config.engine)
            compiled = engine.compile(
                program if config.engine == "pypto" else counterpart_of(program), specs, [], config
            )
            if config.codegen_only:
                return {}, []
            execution = compiled.execute(given)
        except CaseError as error:
            return None, error.findings
    return execution.outputs, [*compiled.findings, *execution.findings]


def compile_errors(kernels: Sequence[Generated], config: RunConfig) -> dict[Generated, list[Finding]]:
    """A program that does not compile is halved, until each kernel at fault is alone."""
    results, findings = launch(kernels, config)
    if results is not None or len(kernels) == 1:
        return {} if results is not None else {kernels[0]: findings}
    return compile_errors(kernels[: len(kernels) // 2], config) | compile_errors(kernels[len(kernels) // 2 :], config)


def real_results(kernels: Sequence[Generated], config: RunConfig) -> dict[Generated, Outcome]:
    results, findings = launch(kernels, config) if kernels else ({}, [])
    if results is not None or len(kernels) == 1:
        return dict.fromkeys(kernels, (results, findings))
    refused = compile_errors(kernels, replace(config, codegen_only=True))
    rest = [kernel for kernel in kernels if kernel not in refused]
    parts = [rest] if refused else [rest[: len(rest) // 2], rest[len(rest) // 2 :]]  # Else one fails as it runs.
    found: dict[Generated, Outcome] = {kernel: (None, errors) for kernel, errors in refused.items()}
    return found | {kernel: each for part in parts for kernel, each in real_results(part, config).items()}


def outcome(kernel: Generated, ours: Results, findings: Sequence[Finding], theirs: Results | None) -> str:
    reported = sorted({each.code for each in findings if each.kind == "miscompile"})
    if theirs is None:
        return "the toolchain FAILS on it" + (", and we have a finding" if findings else "")
    if all(map(torch.equal, share_of(kernel, ours), share_of(kernel, theirs))):
        return f"the same, though we report {reported[0]}" if reported else "the same"
    return f"differs, and we report {reported[0]}" if reported else MISSED


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for family, count in zip(FAMILIES, (100, 50, 25, 25, 2, 0), strict=True):
        parser.add_argument(f"--{family}", type=int, default=count, help="how many kernels of this family")
    parser.add_argument("--first", type=int, default=0, help="the seed of the first kernel of each family")
    parser.add_argument("--platform", default="a2a3sim")
    parser.add_argument("--keep", type=Path, help="a folder for the files of the kernels that we misjudge")
    args = parser.parse_args()
    pypto.set_log_level(pypto.LogLevel.ERROR)  # It warns of each unused variable.
    simulated = resolve_config(RunConfig(platform=args.platform, engine="embedded"))
    real = resolve_config(RunConfig(platform=args.platform, engine="pypto", simulate=False, case_timeout=30))
    tally = Counter[tuple[str, str]]()
    for family, (_, per_program) in FAMILIES.items():
        seeds = range(args.first, args.first + getattr(args, family))
        for _, group in groupby(seeds, lambda seed, size=per_program: seed // size):
            ours = {kernel: launch([kernel], simulated) for kernel in (generate(family, seed) for seed in group)}
            refused = {
                kernel: errors[0].code
                for kernel, (_, findings) in ours.items()
                if (errors := [each for each in findings if each.severity == "error" and each.kind != "miscompile"])
            }
            for kernel, code in refused.items():
                theirs = "fails on it too" if launch([kernel], real)[0] is None else "RUNS it"
                tally[family, words := f"we report {code}, and the toolchain {theirs}"] += 1
                print(f"{family} {kernel.seed}: {words}", flush=True)
            for kernel, (theirs, errors) in real_results([each for each in ours if each not in refused], real).items():
                words = outcome(kernel, *ours[kernel], theirs)
                tally[family, words] += 1
                if words != "the same" and not words.startswith("differs"):
                    print(f"{family} {kernel.seed}: {words}", *(each.problem[:300] for each in errors), flush=True)
                    if args.keep:
                        args.keep.mkdir(parents=True, exist_ok=True)
                        (args.keep / f"{family}_{kernel.seed}.py").write_text(module_text([kernel]))
    for (family, words), count in sorted(tally.items()):
        print(f"{count:6}  {family:14}{words}")
    return int(any(words == MISSED for _, words in tally))


if __name__ == "__main__":
    raise SystemExit(main())
