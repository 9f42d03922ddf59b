"""The verdict on a module's text, through the calls that our stand-in and the real `pypto` both have.

Run as a script under the real `pypto`, it answers each line of JSON on its input with one on its output.
"""

import hashlib
import json
import linecache
import os
import sys
import tempfile
import warnings
from types import ModuleType
from typing import Any


def compile_text(text: str, platform: str, *, real: bool) -> None:
    """Raises whatever the compiler raises."""
    import pypto.language as pl
    import torch
    from pypto import ir
    from pypto.runtime import RunConfig

    def argument(given: Any) -> Any:
        if not isinstance(given, tuple):
            return given
        shape, dtype = given
        name = next(name for name in _TORCH_DTYPES if getattr(pl, name) == dtype)
        return torch.empty(shape, dtype=getattr(torch, _TORCH_DTYPES[name]), device="meta")

    module = sys.modules["slip"] = ModuleType("slip")
    file = module.__file__ = f"/slips/{hashlib.sha256(text.encode()).hexdigest()[:16]}.py"
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
        warnings.simplefilter("ignore")
        exec(compile(text, file, "exec"), vars(module))
        program = module.PROGRAM
        if isinstance(program, pl.JITFunction):
            output = {"save_kernels_dir": folder} if real else {}
            program.compile(*map(argument, module.ARGUMENTS), config=RunConfig(platform=f"{platform}sim", **output))
        else:
            if real and isinstance(program, ir.Function):
                program = ir.Program([program], program.name, program.span)
            output = {"output_dir": folder, "dump_passes": False} if real else {}
            ir.compile(program, platform=f"{platform}sim", **output)


_TORCH_DTYPES = {
    "FP32": "float32",
    "FP16": "float16",
    "BF16": "bfloat16",
    "INT8": "int8",
    "INT16": "int16",
    "INT32": "int32",
    "INT64": "int64",
    "UINT8": "uint8",
    "UINT16": "int16",
    "UINT32": "int32",
    "BOOL": "bool",
    "FP8E4M3FN": "float8_e4m3fn",
    "FP8E5M2": "float8_e5m2",
    "FP8E8M0": "float8_e8m0fnu",
    "FP4": "float4_e2m1fn_x2",
}


def _serve() -> None:
    from pypto import backend

    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # The compiler prints.
    print("ready", file=answers)
    for line in sys.stdin:
        platform, text = json.loads(line)
        backend.reset_for_testing()
        try:
            compile_text(text, platform, real=True)
            error = ""
        except Exception as raised:
            error = f"{type(raised).__name__}: {raised}"[:2000]
        print(json.dumps(error), file=answers)


if __name__ == "__main__":
    _serve()
