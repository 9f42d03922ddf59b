"""What a case costs when it passes and when it fails, beside another checkout of pto-harness.

    python -m benchmarks.failure_cost --baseline CHECKOUT [--rounds N]

Each figure is the median CPU time of `TestRunner.run`, compile included, in a process that is warm. The two checkouts
take turns. The last column counts the calls that a passing case makes into the modules that look for suspects.
It exits with 1 if there is such a call, or if a failing case takes more than three times as long as in the baseline.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
LARGER = [("spmd(4)", "spmd(64)"), ("[64, 128]", "[1024, 512]"), ("128", "512")]
LONGER = [("range(4)", "range(64)"), ("* 128", "* 2048"), ("2, 128, 32", "2, 2048, 32"), ("[256, 32]", "[4096, 32]")]
# Each has its class in `guilty_kernels.py`, the edits that resize it, and its fault.
SUBJECTS = {
    "layer norm, 64 x 128": ("LayerNorm", [], ("padded = pl.add", "padded = pl.sub")),
    "layer norm, 1024 x 512": ("LayerNorm", LARGER, ("padded = pl.add", "padded = pl.sub")),
    "attention, 128 keys": ("Flash", [], ("products, 0.2", "products, 0.25")),
    "attention, 2048 keys": ("Flash", LONGER, ("products, 0.2", "products, 0.25")),
    "gated MLP": ("GatedMlp", [], ("pl.neg(gate)", "gate")),
    "AdamW": ("AdamW", [], ("0.0199)\n", "0.0299)\n")),
    "quantised matmul": ("QuantisedMatmul", [], ("peak, 127.0", "peak, 128.0")),
}
MODULES = "backward_slice", "golden_values", "kernel_values", "lineup", "ranking", "steps", "suspects"
SEARCHING = tuple(f"debug/{name}.py" for name in MODULES)


def case_of(folder, name, edits):
    """From a new file each time, so that nothing is compiled already."""
    text = (ROOT / "benchmarks/guilty_kernels.py").read_text()
    for old, new in edits:
        assert old in text, old
        text = text.replace(old, new)
    path = Path(tempfile.mkdtemp(dir=folder), "kernels.py")
    path.write_text(text)
    return runpy.run_path(str(path))[name]()


def serve():
    """Answers each line of stdin, which names a subject, with its figures."""
    from harness import TestRunner, standin

    def timed(case, passes):
        started = time.process_time()
        result = TestRunner().run(case)
        assert result.passed == passes and (passes or "[mismatch]" in result.error), result.error
        return time.process_time() - started

    standin.install()
    with tempfile.TemporaryDirectory() as folder:
        for line in sys.stdin:
            (name, resized, fault), files = SUBJECTS[line.strip()], []
            passing = timed(case_of(folder, name, resized), True)
            failing = timed(case_of(folder, name, [*resized, fault]), False)
            case = case_of(folder, name, resized)
            sys.setprofile(
                lambda frame, event, _, files=files: event == "call" and files.append(frame.f_code.co_filename)
            )
            timed(case, True)
            sys.setprofile(None)
            calls = sum(file.endswith(SEARCHING) for file in files)
            print(json.dumps([passing, failing, calls]), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, required=True, help="a checkout of the version to compare with")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    servers = [
        subprocess.Popen([sys.executable, __file__, "--serve"], env=os.environ | {"PYTHONPATH": str(tree)}, **pipes)
        for tree in (ROOT, options.baseline.resolve())
    ]

    def ask(server, subject):
        print(subject, file=server.stdin, flush=True)
        return json.loads(server.stdout.readline())

    for server in servers:
        ask(server, next(iter(SUBJECTS)))
    print("| Case | Passing, ms | Baseline | Failing, ms | Baseline | Failing / baseline | Calls when passing |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    is_missed = False
    for subject in SUBJECTS:
        rounds = [[*ask(servers[0], subject), *ask(servers[1], subject)] for _ in range(options.rounds)]
        passing, failing, calls, passed, failed, _ = map(median, zip(*rounds, strict=True))
        times = " | ".join(f"{1000 * each:.0f}" for each in (passing, passed, failing, failed))
        print(f"| {subject} | {times} | {failing / failed:.1f} | {calls:.0f} |", flush=True)
        is_missed |= failing > 3 * failed or calls > 0
    for server in servers:
        server.communicate()
    sys.exit(is_missed)


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["--serve"] else main()
