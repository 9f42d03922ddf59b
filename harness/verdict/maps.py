"""Pictures of where an output is wrong. A cell shows the worst element in it, so a single one is never lost."""

import struct
import zlib

import torch
from torch import Tensor

from harness.verdict.formats import as_matrix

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
