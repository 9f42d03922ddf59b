"""Whole programs from the text of one kernel's body, which both our front end and the real compiler accept."""

import re
import textwrap


def program(body: str, optimizations: str = "") -> str:
    """A name such as `a_64x256_fp32` is a tensor parameter; those that start with y or z are written."""
    types = {
        found[0]: f"pl.Tensor[{[int(n) for n in found[1].split('x')]}, pl.{found[2].upper()}]"
        for found in re.finditer(r"\b[a-z]\d*_(\d+(?:x\d+)*)_([a-z]+\d+)\b", body)
    }
    outputs = [name for name in types if name[0] in "yz"]
    parameters = ", ".join(f"{n}: pl.InOut[{t}]" if n in outputs else f"{n}: {t}" for n, t in types.items())
    returns = ", ".join(types[name] for name in outputs)
    head = f"(self, {parameters}) -> {returns if len(outputs) == 1 else f'tuple[{returns}]'}:\n"
    body, results = textwrap.dedent(body).strip() + "\n", ", ".join(outputs)

    def function(kind: str, name: str, text: str) -> str:
        text = textwrap.indent(f"{text}return {results}\n", "    ")
        return f"@pl.function(type=pl.FunctionType.{kind})\ndef {name}{head}{text}"

    if optimizations:
        scope = f"with pl.at(level=pl.Level.CORE_GROUP, optimizations=[{optimizations}]):\n"
        functions = function("Opaque", "main", scope + textwrap.indent(body, "    "))
    else:
        call = f"{results} = self.kernel({', '.join(types)})\n"
        functions = function("InCore", "kernel", body) + function("Orchestration", "main", call)
    return "@pl.program\nclass Program:\n" + textwrap.indent(functions, "    ")
