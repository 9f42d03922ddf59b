"""Random kernels for `benchmarks.hunt`, as text. Many of them fit in one program, as compiling C++ is what takes time.

Kernel number `k` of a program owns row `k` of `n` and `out`, and rows `16k` to `16k + 16` of `x`, `y` and `z`. A kernel
of the family `whole` uses `p`, `q` and `r` whole, so it is alone in its program.
"""

import random
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

SLOTS = 64  # Elements of a row of `out`.
WIDTH = 32


class Generated(NamedTuple):
    family: str
    seed: int
    text: str  # Statements of an orchestrator, or with `in_block` of a `pl.at` block.
    in_block: bool


class Writer:
    def __init__(self, rng: random.Random, place: int) -> None:
        self.rng, self.place = rng, place
        self.lines: list[str] = []
        self.depth = self.names = 0

    def emit(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    def name(self, letter: str) -> str:
        self.names += 1
        return f"{letter}{self.place}_{self.names}"

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.emit(head)
        self.depth += 1
        yield
        self.depth -= 1

    def chance(self, share: float) -> bool:
        return self.rng.random() < share


class Scalars(Writer):
    """Index arithmetic, branches and loops. Each statement that writes folds a value into its own element of `out`."""

    def __init__(self, rng: random.Random, place: int, in_kernel: bool) -> None:
        super().__init__(rng, place)
        self.in_kernel, self.slots = in_kernel, 0

    def expression(self, names: Sequence[str], depth: int = 2) -> str:
        """It has a variable in it. Its size is bounded, so that nothing overflows."""
        rng = self.rng
        if depth == 0 or self.chance(0.15):
            return rng.choice(names)
        left, small = self.expression(names, depth - 1), rng.choice([1, 2, 3, 4, 4, 5, 8])
        right = self.expression(names, depth - 1) if self.chance(0.4) else str(small)
        match rng.choices(range(9), [4, 5, 2, 3, 3, 1, 1, 1, 0.5])[0]:
            case 0:
                return f"({left} + {right})"
            case 1:
                return f"({left} - {right})" if self.chance(0.8) else f"({right} - {left})"
            case 2:
                return f"({left} * {small})"
            case 3:
                return f"({left} // {small})"
            case 4:
                return f"({left} % {small})"
            case 5:
                return f"pl.min({left}, {right})"
            case 6:
                return f"pl.max({left}, {rng.choice([right, '0'])})"
            case 7:
                return f"(({left} + {small * rng.randint(1, 2)}) {rng.choice(['%', '//'])} {small})"
        return f"(-{left})"

    def test(self, names: Sequence[str]) -> str:
        rng = self.rng
        right = self.expression(names, 1) if self.chance(0.3) else rng.choice([0, 0, 0, 1, 2, 3, -1])
        test = f"{self.expression(names, rng.randint(0, 2))} {rng.choice(['<', '<=', '>', '>=', '==', '!='])} {right}"
        return (
            f"{test} {rng.choice(['and', 'or'])} {self.test(names)}" if self.in_kernel and self.chance(0.15) else test
        )

    def write(self, value: str) -> None:
        cell, self.slots = f"out, [{self.place}, {self.slots % SLOTS}]", self.slots + 1
        self.emit(f"{(old := self.name('w'))} = pl.read({cell})")
        self.emit(f"pl.write({cell}, pl.cast(({old} * 31 + {value}) % 1000003, pl.INT32))")

    def statements(self, names: list[str], carried: Sequence[str], count: int, loops: int, jumps: bool) -> None:
        names = list(names)
        for _ in range(count):
            match self.rng.choices(range(6), [3, 3, 2 * (self.depth < 4), 2 * (loops < 2), 1, 0.4 * jumps])[0]:
                case 0:
                    self.emit(f"{(name := self.name('d'))} = {self.expression(names)}")
                    names.append(name)
                case 1:
                    self.emit(f"{(name := self.name('e'))} = {self.expression(names, 3)}")
                    self.write(name)
                case 2:
                    with self.block(f"if {self.test(names)}:"):
                        self.statements(names, carried, self.rng.randint(0, 2), loops, jumps)
                    if self.chance(0.4):
                        with self.block("else:"):
                            self.statements(names, carried, 1, loops, jumps)
                case 3:
                    self.loop(names, carried, loops)
                case 4:
                    self.emit(f"{self.rng.choice(carried)} = {self.expression(names, 1)} % 50")
                case 5:
                    with self.block(f"if {self.test(names)}:"):
                        self.emit(self.rng.choice(["break", "continue"]))
        self.write(self.rng.choice(names))

    def loop(self, names: list[str], carried: Sequence[str], loops: int) -> None:
        rng, index = self.rng, self.name("i")
        near = f"{rng.choice(names)} % 4"
        kind, bounds = rng.choices(
            [
                ("range", f"{rng.randint(1, 5)}"),
                ("range", f"{rng.randint(-2, 2)}, {rng.randint(2, 7)}, {rng.randint(1, 3)}"),
                ("range", f"{near} - 1, {near} + 2"),
                ("range", f"pl.min({self.expression(names, 1)}, 4)"),
                ("unroll", f"{rng.randint(1, 3)}"),
                ("pipeline", f"{rng.randint(2, 5)}, stage=2") if self.in_kernel else ("range", "3, -1, -1"),
            ],
            [4, 2, 1, 2, 1, 1],
        )[0]
        with self.block(f"for {index} in pl.{kind}({bounds}):"):
            jumps = kind == "range" and "unroll" not in "".join(self.lines)
            self.statements([*names, index, index], carried, rng.randint(1, 3), loops + 1, jumps)

    def kernel(self) -> None:
        names = []
        for column in self.rng.sample([*range(8), 7], 2):  # The last column has a negative number.
            read = f"pl.read(n, [{self.place}, {column}])"
            self.emit(f"{(name := self.name('a'))} = pl.cast({read}, pl.INDEX)")
            names.append(name)
        self.emit(f"{(carried := self.name('c'))} = {names[0]} - {self.rng.choice([0, 0, 1])}")
        self.loop([*names, carried], [carried], 0)
        self.write(carried)


class Tiles(Writer):
    """Tiles of 8 rows that are viewed, updated in place, exchanged in loops and chosen by branches."""

    def __init__(self, rng: random.Random, place: int, tensor_level: bool) -> None:
        super().__init__(rng, place)
        self.tensor_level = tensor_level
        self.loops = ["range(3)", "range(2)", "range(1)", "unroll(2)", "pipeline(4, stage=2)"]

    def load(self, tensor: str, row: str | int) -> str:
        offsets, shape = f"[{16 * self.place} + {row}, 0]", f"[8, {WIDTH}]"
        return (
            f"pl.slice({tensor}, {shape}, {offsets})" if self.tensor_level else f"pl.load({tensor}, {offsets}, {shape})"
        )

    def store(self, tile: str, tensor: str, row: int) -> None:
        offsets = f"[{16 * self.place + row}, 0]"
        call = f"assemble({tensor}, {tile}, {offsets})" if self.tensor_level else f"store({tile}, {offsets}, {tensor})"
        self.emit(f"pl.{call}" if not self.tensor_level and self.chance(0.3) else f"{tensor} = pl.{call}")

    def value(self, tiles: Sequence[str], indices: Sequence[str]) -> str:
        rng, (a, b) = self.rng, self.rng.choices(tiles, k=2)
        match rng.choices(range(7), [4, 2, 2, 1, 1, 1, 1])[0]:
            case 0:
                return f"pl.{rng.choice(['add', 'sub', 'maximum', 'minimum'])}({a}, {b})"
            case 1:
                return rng.choice([f"pl.neg({a})", f"pl.relu({a})", f"pl.add({a}, 3.0)", f"pl.mul({a}, 2.0)"])
            case 2:
                return self.load(rng.choice("xxz"), rng.choice([0, 4, 8, *indices]))
            case 3:
                return f"pl.reshape(pl.neg(pl.reshape({a}, [16, {WIDTH // 2}])), [8, {WIDTH}])"
            case 4:
                return f"pl.col_expand_add({a}, pl.slice({b}, [1, {WIDTH}], [{rng.choice([0, 3, *indices])}, 0]))"
            case 5:
                return f"pl.cast(pl.cast({a}, pl.INT32), pl.FP32)"
        half = f"[8, {WIDTH // 2}]"
        return f"pl.concat(pl.neg(pl.slice({a}, {half}, [0, {WIDTH // 2}])), pl.neg(pl.slice({b}, {half}, [0, 0])))"

    def statements(self, tiles: list[str], indices: Sequence[str], count: int) -> None:
        rng, tiles = self.rng, list(tiles)
        for _ in range(count):
            a, b = rng.sample(tiles, 2)
            match rng.choices(range(8), [2, 3, 1, 1, 1.5, 1, 2 * (self.depth < 2), 2 * (self.depth < 2)])[0]:
                case 0:
                    self.emit(f"{(name := self.name('t'))} = {self.value(tiles, indices)}")
                    tiles.append(name)
                case 1:
                    self.emit(f"{a} = {self.value(tiles, indices)}")
                case 2:
                    self.emit(f"{a} = {b}")
                case 3:
                    for line in (f"{(old := self.name('t'))} = {a}", f"{a} = {b}", f"{b} = {old}"):
                        self.emit(line)
                case 4:
                    part = f"pl.neg(pl.slice({rng.choice(tiles)}, [4, {WIDTH}], [{rng.choice([0, 4])}, 0]))"
                    assemble = "pl.assemble" if self.tensor_level else "pl.tile.assemble"
                    self.emit(f"{a} = {assemble}({a}, {part}, [{rng.choice([0, 4, *indices])}, 0])")
                case 5:
                    self.store(a, "z", rng.choice([0, 8]))
                case 6:
                    index = self.name("i")
                    loop = rng.choice(self.loops)
                    with self.block(f"for {index} in pl.{loop}:"):
                        self.statements(tiles, [*indices, index], rng.randint(1, 3))
                case 7:
                    tested = rng.choice([*indices, f"pl.read(n, [{self.place}, {rng.randrange(7)}])"])
                    with self.block(f"if {tested} % 2 == 0:"):
                        self.statements(tiles, indices, rng.randint(1, 2))
                    if self.chance(0.4):
                        with self.block("else:"):
                            self.statements(tiles, indices, 1)

    def kernel(self) -> None:
        tiles = [self.name("t"), self.name("t")]
        for tile, row in zip(tiles, (0, 8), strict=True):
            self.emit(f"{tile} = pl.add({self.load('x', row)}, 1.0)")
        self.statements(tiles, [], self.rng.randint(2, 4))
        for tile, row in zip(tiles, (0, 8), strict=True):
            self.store(tile, "y", row)


class Columns(Tiles):
    """As `Tiles`, with a column that is reduced from them and shifts them, and with loops of more kinds."""

    def __init__(self, rng: random.Random, place: int) -> None:
        super().__init__(rng, place, tensor_level=True)
        self.column = self.name("m")
        count = f"pl.cast(pl.read(n, [{place}, 0]), pl.INDEX) % 4"
        self.loops += ["pipeline(3, stage=2)", "pipeline(2, stage=2)", "pipeline(4, stage=3)", f"range({count})"]
        self.loops.append(f"pipeline({count}, stage=2)")

    def value(self, tiles: Sequence[str], indices: Sequence[str]) -> str:
        if self.chance(0.2):
            return f"pl.row_expand_sub({self.rng.choice(tiles)}, {self.column})"
        return super().value(tiles, indices).replace("relu", "neg")

    def statements(self, tiles: list[str], indices: Sequence[str], count: int) -> None:
        if not self.depth:
            self.emit(f"{self.column} = pl.row_max({tiles[0]})")
        elif self.chance(0.5):
            reduced = f"pl.row_max({self.rng.choice(tiles)})"
            value = self.rng.choice([reduced, f"pl.add({self.column}, {reduced})", f"pl.mul({self.column}, 2.0)"])
            if self.chance(0.3):
                self.emit(f"{(name := self.name('m'))} = {value}")
                value = name
            self.emit(f"{self.column} = {value}")
        super().statements(tiles, indices, count)
        if not self.depth:
            self.emit(f"{tiles[1]} = pl.row_expand_sub({tiles[1]}, {self.column})")


class Whole(Writer):
    """Tasks that read and assign whole tensors, their halves and their views, in loops of the orchestrator."""

    def half(self, tensor: str, indices: Sequence[str]) -> str:
        start = self.rng.choice(["0", "8", *(f"{index} * 8" for index in indices)])
        return f"{tensor}[{start} : {start} + 8, :]"

    def task(self, tensors: Sequence[str], indices: Sequence[str]) -> None:
        rng = self.rng
        with self.block("with pl.at(level=pl.Level.CORE_GROUP):"):
            for _ in range(rng.randint(1, 2)):
                target, (a, b) = rng.choice(tensors[1:]), rng.choices(tensors, k=2)
                match rng.randrange(4):
                    case 0:
                        self.emit(f"{target}[:] = pl.add({a}, {b})")
                    case 1:
                        self.emit(f"{target}[:] = pl.sub({a}[:, :], {b}[:, :])")
                    case 2:
                        self.emit(f"{self.half(target, indices)} = pl.add({self.half(a, indices)}, 1.0)")
                    case 3:
                        self.emit(f"{target} = pl.assemble({target}, pl.neg({a})[0:8, :], [8, 0])")

    def kernel(self) -> None:
        tensors = ["p", "q", "r"]
        if self.chance(0.5):
            self.emit(f"made = pl.create_tensor([16, {WIDTH}], dtype=pl.FP32)")
            with self.block("with pl.at(level=pl.Level.CORE_GROUP):"):
                self.emit("made[:] = pl.neg(p)")
            tensors.append("made")
        if self.chance(0.3):
            self.emit(f"view = pl.slice(z, [16, {WIDTH}], [0, 0])")
            tensors.append("view")
        for _ in range(self.rng.randint(1, 2)):
            if self.chance(0.4):
                with self.block(f"for {(index := self.name('i'))} in pl.range(2):"):
                    self.task(tensors, [index])
            else:
                self.task(tensors, [])
        with self.block("with pl.at(level=pl.Level.CORE_GROUP):"):
            self.emit(f"y[0:16, :] = pl.neg({self.rng.choice(tensors[1:])}[:, :])")


FAMILIES = {  # How each is written, and how many go into one program.
    "scalars": (lambda rng, place: Scalars(rng, place, in_kernel=True), 25),
    "orchestrator": (lambda rng, place: Scalars(rng, place, in_kernel=False), 25),
    "tiles": (lambda rng, place: Tiles(rng, place, tensor_level=False), 10),
    "tensors": (lambda rng, place: Tiles(rng, place, tensor_level=True), 10),
    "whole": (Whole, 1),
    "columns": (Columns, 10),
}


def generate(family: str, seed: int) -> Generated:
    make, per_program = FAMILIES[family]
    writer = make(random.Random(f"{family} {seed}"), seed % per_program)
    writer.kernel()
    return Generated(family, seed, "\n".join(writer.lines), family not in ("orchestrator", "whole"))


def module_text(kernels: Sequence[Generated]) -> str:
    """A file that defines `program`. The kernels are of one family, and have different places."""
    body = "\n".join(kernel.text for kernel in kernels)
    if kernels[0].in_block:
        body = "with pl.at(level=pl.Level.CORE_GROUP):\n" + textwrap.indent(body, "    ")
    if kernels[0].family == "orchestrator":  # The compiler wants one task at least.
        body += "\nwith pl.at(level=pl.Level.CORE_GROUP):\n    q[:] = pl.neg(p)"
    kinds = {name: "pl.Tensor" if name in "nxp" else "pl.InOut[pl.Tensor]" for name in tensors(kernels[0].family)}
    return (
        f"import pypto.language as pl\n\n\n@pl.jit\ndef program({', '.join(map(': '.join, kinds.items()))}):\n"
        f"{textwrap.indent(body, '    ')}\n    return out, y, z, q, r\n"
    )


def tensors(family: str) -> dict[str, torch.Tensor]:
    """Small integers, so that every result is exact."""
    count, generator = FAMILIES[family][1], torch.Generator().manual_seed(0)

    def drawn(low: int, rows: int, columns: int) -> torch.Tensor:
        return torch.randint(low, 9, (rows, columns), generator=generator, dtype=torch.int32)

    numbers = drawn(0, count, 8)
    numbers[:, 7] -= 9
    floats = {name: drawn(-9, 16 * count if name in "xyz" else 16, WIDTH).float() for name in "xyzpqr"}
    return {"n": numbers, "out": torch.zeros(count, SLOTS, dtype=torch.int32), **floats}


def share_of(kernel: Generated, results: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    """The part of a program's results that one of its kernels may write."""
    place = kernel.seed % FAMILIES[kernel.family][1]
    own = [results["out"][place], *(results[name][16 * place : 16 * place + 16] for name in "yz")]
    return [*own, results["q"], results["r"]] if kernel.family == "whole" else own
