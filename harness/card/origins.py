"""Which elements of a buffer are undefined, and where each of those was born."""

import numpy as np

from harness.card.cells import Cells
from harness.card.values import Data, repeated


class OriginMap:
    """The origins of a buffer that is partly undefined. Windows are given as `Cells` takes them."""

    __slots__ = ("_cells", "last_defined", "undefined_bytes")

    def __init__(self, size: int, origin: int) -> None:
        self._cells = Cells(size, origin)
        self.undefined_bytes = size if origin else 0
        self.last_defined: Data | None = None  # A window that is often stored again at once.

    def get(self, start: int, data: Data) -> Data | None:
        """The origin of each element, or None if all are defined. It is not to be written: it may repeat its items."""
        cells = self._cells
        if not np.count_nonzero(cells.under(start, data)):
            return None
        if data.strides[-1] == data.itemsize:
            rows = cells.by_row(start, data)
            if rows.shape[-1] == 1 or not np.count_nonzero(rows != rows[..., :1]):
                return repeated(rows[..., :1].copy(), data.shape)
            if cells.grain % data.itemsize == 0:
                return rows.repeat(cells.grain // data.itemsize, -1)
        origins: Data = cells.by_element(start, data).max(-1)
        return origins

    def define(self, start: int, data: Data) -> None:
        cells, self.last_defined = self._cells.under(start, data), data
        self.undefined_bytes -= int(np.count_nonzero(cells)) * self._cells.grain
        cells.fill(0)

    def set(self, start: int, data: Data, origins: Data) -> None:
        """`origins` broadcasts to the window. Where it has one for each row, the cells can stay large."""
        if origins.shape[-1] == 1 and data.strides[-1] == data.itemsize:
            cells = self._cells.by_row(start, data)
        else:
            cells, origins = self._cells.by_element(start, data), origins[..., None]
        before, self.last_defined = np.count_nonzero(cells), None
        cells[...] = origins
        self.undefined_bytes += int(np.count_nonzero(cells) - before) * self._cells.grain


def by_rows(origins: Data) -> Data:
    """One origin for each row if that says all, and otherwise these."""
    first = origins[..., :1]
    return first if origins.strides[-1] == 0 or not np.count_nonzero(origins != first) else origins
