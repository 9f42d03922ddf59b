"""Describes a mismatch: what its wrong elements have in common, and maps of where they are.

A cell of a map shows the worst element in it, so a single one is never lost.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from harness.core.ranges import RANGES_SHOWN, runs
from harness.verdict.formats import as_matrix, name_of, ordinal, unit
from harness.verdict.reference import Output

_TILE_SIDES = (256, 128, 64, 32, 16, 8)
_FEWEST = 4  # Fewer wrong elements than this have anything in common by chance.


@dataclass(frozen=True)
class Mismatch:
    output: Output
    got: Tensor
    compared: Tensor
    wrong: Tensor
    stored: bool | None = None  # Whether the kernel stored the worst of them. None if the engine cannot tell.

    @property
    def pairs(self) -> tuple[Tensor, Tensor]:
        """Got and expected, of the wrong elements."""
        return self.output.numbers(self.got)[self.wrong].double(), self.output.wanted[self.wrong].double()

    def close(self, a: Tensor, b: Tensor) -> Tensor:
        """Near enough to support a guess."""
        if not self.output.is_real:
            return a == b
        slack = max(4 * unit(self.got.dtype), 1e-4)
        return torch.isclose(a, b, rtol=slack, atol=slack * float(b.abs().nan_to_num(0.0, 0.0).median()))


def _spans(flags: Tensor) -> str:
    """`3, 8..15`, for the places that are set."""
    found = runs(flags.nonzero().flatten().numpy())
    text = ", ".join(f"{run[0]}..{run[-1]}" if run[1:] else str(run[0]) for run in found[:RANGES_SHOWN])
    return text + (f" and {len(found) - RANGES_SHOWN} more runs" if len(found) > RANGES_SHOWN else "")


def _whole(bad: Tensor, counted: Tensor) -> bool:
    """Whether the parts with any wrong element are wrong throughout, luck apart, and some part is right."""
    hit = bad > 0
    return bool((bad >= 0.75 * counted)[hit].all() and (counted[~hit] > 0).any())


def _places(m: Mismatch) -> Iterator[str]:
    if int(m.wrong.sum()) < 2:
        return
    if torch.equal(m.wrong, m.compared):
        yield "every compared element is wrong"
        return
    found = False
    for axis in range(m.wrong.dim()):
        bad, counted = (x.movedim(axis, 0).reshape(x.shape[axis], -1).sum(1) for x in (m.wrong, m.compared))
        if int(counted.max()) > 1 and _whole(bad, counted):
            found, hit = True, bad > 0
            noun = {-1: "columns", -2: "rows"}.get(axis - m.wrong.dim(), f"slices of axis {axis}")
            tail = bool(hit[int(hit.int().argmax()) :][counted[int(hit.int().argmax()) :] > 0].all())
            yield f"whole {noun} are wrong: {_spans(hit)}" + (f" (the tail of {len(hit)})" if tail else "")
    if not found:
        yield from _tail(m) or _tiles(m) or _extent(m)


def _tail(m: Mismatch) -> list[str]:
    wrong, compared = m.wrong.flatten(), m.compared.flatten()
    first = int(wrong.int().argmax())
    if compared[:first].any() and wrong.sum() >= 0.9 * compared[first:].sum():
        return [f"the tail is wrong: the last {len(wrong) - first} of {len(wrong)} elements"]
    return []


def _tiles(m: Mismatch) -> list[str]:
    wrong, compared = as_matrix(m.wrong), as_matrix(m.compared)
    shapes = [(h, w) for h in _TILE_SIDES for w in _TILE_SIDES if h < wrong.shape[0] and w < wrong.shape[1]]

    def per_tile(x: Tensor, h: int, w: int) -> Tensor:
        padded = torch.nn.functional.pad(x, (0, -x.shape[1] % w, 0, -x.shape[0] % h))
        return padded.view(-1, h, padded.shape[1] // w, w).sum((1, 3))

    # Count once in the smallest tiles, of which all the others are made.
    least = _TILE_SIDES[-1]
    cells = [per_tile(x.to(torch.uint8), least, least) for x in (wrong, compared)]
    for h, w in sorted(shapes, key=lambda shape: -shape[0] * shape[1]):
        bad, counted = (per_tile(x, h // least, w // least) for x in cells)
        if _whole(bad, counted) and bad.sum() >= 0.9 * counted[bad > 0].sum():
            corners = [f"[{r * h}, {c * w}]" for r, c in bad.nonzero()[:6].tolist()]
            more = int((bad > 0).sum()) - len(corners)
            return [f"whole {h}x{w} tiles are wrong, at {', '.join(corners)}" + (f" and {more} more" if more else "")]
    return []


def _extent(m: Mismatch) -> list[str]:
    indices = m.wrong.nonzero()
    low, high = indices.amin(0), indices.amax(0) + 1
    if len(indices) < _FEWEST or (high - low).prod() > m.wrong.numel() / 2:
        return []
    return [f"all lie in [{', '.join(f'{a}:{b}' for a, b in zip(low.tolist(), high.tolist(), strict=True))}]"]


def _special_values(m: Mismatch) -> Iterator[str]:
    got, wanted = m.pairs
    for what, count in (
        ("NaN", got.isnan().sum()),
        ("infinite where the golden is finite", (got.isinf() & wanted.isfinite()).sum()),
        ("finite where the golden is infinite", (got.isfinite() & wanted.isinf()).sum()),
    ):
        if count:
            yield f"{int(count)} of them {'is' if count == 1 else 'are'} {what}"


def _unwritten(m: Mismatch) -> str | None:
    got, _ = m.pairs
    if not m.stored and torch.equal(got, m.output.numbers(m.output.initial)[m.wrong].double()):
        unless = ", unless the kernel stored the same values" * (m.stored is None)
        return "they still hold what the buffer started with" + ("" if got.any() else ", zeros") + unless
    if len(got) >= _FEWEST and (got == got[0]).all():
        return f"they are all {got[0].item() + 0.0:g}"
    return None


def _moved(m: Mismatch) -> str | None:
    got, wanted = m.output.numbers(m.got).double(), m.output.wanted.double()
    if int(m.wrong.sum()) < _FEWEST:
        return None

    def explains(candidate: Tensor) -> bool:
        return bool(m.close(got[m.wrong], candidate[m.wrong]).double().mean() >= 0.9)

    if wanted.dim() >= 2:
        swapped = (*wanted.shape[:-2], wanted.shape[-1], wanted.shape[-2])
        if explains(wanted.mT.reshape(wanted.shape)) or explains(wanted.reshape(swapped).mT):
            return "the result is the transpose of the golden's"
    for axis in range(wanted.dim()):
        for shift in (1, -1):
            if explains(wanted.roll(shift, axis)):
                return f"the result is the golden's shifted by {shift:+} along axis {axis}"
    return None


def _one_ulp(m: Mismatch) -> str | None:
    got, wanted = m.pairs
    if not m.output.is_real or not (got.isfinite() & wanted.isfinite()).all():
        return None
    ours, theirs = ordinal(got, m.got.dtype), ordinal(wanted, m.got.dtype)
    if not ((ours - theirs).abs() == 1).all():
        return None
    away = ours.abs() > theirs.abs()
    if (away & (theirs % 2 == 0)).all():
        how = "as at ties that the kernel rounds away from zero and the golden to even"
    elif (~away & (ours % 2 == 0)).all():
        how = "as at ties that the kernel rounds to even and the golden away from zero"
    else:
        ways = {"towards zero": ~away, "away from zero": away, "upwards": ours > theirs, "downwards": ours < theirs}
        how = next((f"always {way}" for way, flags in ways.items() if flags.all()), "in either direction")
    return f"each is one ULP of {name_of(m.got.dtype)} off, {how}. harness.cast rounds as pl.cast does"


def _scaled(m: Mismatch) -> str | None:
    got, wanted = m.pairs
    if len(got) < _FEWEST or not (got.isfinite() & wanted.isfinite()).all():
        return None
    gap = got - wanted
    factor, offset = float((got / wanted).nanmedian()), float(gap.median())
    # A guess must account for nearly all of the error, or for all that rounding does not.
    rounding = unit(m.got.dtype) * float(got.norm()) if m.output.is_real else 0.0
    enough = min(max(0.05 * float(gap.norm()), rounding), 0.5 * float(gap.norm()))
    # Beside the error, any small factor fits a result that is far too small. So it must fit the result as well.
    if (got - factor * wanted).norm() <= min(enough, 0.25 * float(got.norm())):
        return f"they are the golden's times a constant factor, {factor:.6g}"
    return f"they are the golden's plus a constant, {offset:.6g}" if (gap - offset).norm() <= enough else None


def describe(mismatch: Mismatch) -> list[str]:
    guess = _one_ulp(mismatch) or _unwritten(mismatch) or _scaled(mismatch) or _moved(mismatch)
    return [*_places(mismatch), *_special_values(mismatch), *([guess] if guess else [])]


_TEXT_SIZE = 16, 64
_IMAGE_SIDE = 512
# By the classes of `_classes`: not compared, right, wrong by up to 10, 1,000 or more times the tolerance, not finite.
_MARKS = " .xX#!"
_COLOURS = (208, 208, 208), (247, 251, 255), (253, 174, 97), (227, 74, 51), (140, 0, 20), (90, 0, 160)
_NEARLY_WRONG = 107, 174, 214  # A right element shades towards this as it uses up its tolerance.


def _pooled(share: Tensor, compared: Tensor, most: tuple[int, int]) -> tuple[Tensor, tuple[int, int]]:
    """The worst share in each cell, or -1 if none is compared; and the elements to a cell."""
    matrix = as_matrix(share.masked_fill(~compared, -1))
    cell = -(-matrix.shape[0] // most[0]), -(-matrix.shape[1] // most[1])
    return torch.nn.functional.max_pool2d(matrix[None], cell, ceil_mode=True)[0], cell


def _classes(cells: Tensor) -> Tensor:
    edges = torch.tensor([-0.5, 1, 10, 1000, torch.finfo(torch.float64).max], dtype=torch.float64)
    return torch.bucketize(cells, edges)


def error_map(share: Tensor, compared: Tensor) -> str:
    cells, (height, width) = _pooled(share, compared, _TEXT_SIZE)
    margin = len(str((len(cells) - 1) * height))
    rows = [
        f"{r * height:>{margin}} |{''.join(_MARKS[c] for c in row)}|" for r, row in enumerate(_classes(cells).tolist())
    ]
    key = "'.' right, 'x' over the tolerance, 'X' 10 times, '#' 1,000 times, '!' beyond measure"
    return "\n".join([f"map, {height}x{width} elements a cell: {key}", *rows])


def heat_map(share: Tensor, compared: Tensor) -> bytes:
    """A PNG."""
    cells, _ = _pooled(share, compared, (_IMAGE_SIDE, _IMAGE_SIDE))
    classes, colours = _classes(cells), torch.tensor(_COLOURS, dtype=torch.float64)
    shaded = torch.lerp(colours[1], torch.tensor(_NEARLY_WRONG, dtype=torch.float64), cells.clamp(0, 1)[..., None])
    pixels = torch.where((classes == 1)[..., None], shaded, colours[classes]).to(torch.uint8)
    for axis in (0, 1):
        zoom = max(_IMAGE_SIDE // max(cells.shape), -(-32 // cells.shape[axis]))
        pixels = pixels.repeat_interleave(zoom, axis)
    height, width, _ = pixels.shape
    scanlines = torch.nn.functional.pad(pixels.flatten(1), (1, 0)).numpy().tobytes()  # Each starts with "no filter".
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(scanlines),
        b"IEND",
    )
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)
