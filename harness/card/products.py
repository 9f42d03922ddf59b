"""Matrix products, of one iteration and of a batch.

BLAS sums in an order that depends on the shapes and on which operands are transposed, and on nothing else. So a batch
keeps each product apart, and makes the very call of BLAS that one iteration makes. It saves all the work around those.

A chain of products into one accumulator waits until that is used. The chain's windows of the weights are then converted
in one pass, and multiplied by one call of NumPy, which is long enough for the run's threads to work side by side.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from harness.card import int8
from harness.card.batch import Form, Lazy, Padded, Strided, Varying
from harness.card.speculation import Speculation
from harness.card.threads import Threads
from harness.card.values import Data, Extents, Partial, Poison, reach, unbroadcast

_EXACT_DEPTH = 1024  # FP32 holds every sum of this many products of INT8.
_FEW_ROWS = 16  # With no more on the left, much of the time goes into packing a large, transposed right operand.
_LARGE = 16384  # Elements of such an operand.
_PACKING = 16  # Converting and packing the right operand costs as much as this many more rows on the left.
_WORTH_A_CALL, _WORTH_A_THREAD = 1 << 21, 1 << 24  # Multiplications. Iterations with fewer share a call of NumPy.
_WORTH_A_POOL = 1 << 27  # Those of a run so far, from which it pays to start its threads.
_MOST_CONVERTED = 1 << 20  # Elements of the right operands of one run.
_LONGEST_CHAIN = 64  # Products that may wait, each holding its operands.


def multiply_floats(a: Data, b: Data) -> Data:
    dtype = np.float64 if a.itemsize == 8 else np.float32  # FP64 comes only from a wide run.
    if _lies_by_rows(a, dtype) and _lies_by_rows(b, dtype) and not np.may_share_memory(a, b):
        product: Data = a @ b
        return product
    return np.ascontiguousarray(_contract(np.ascontiguousarray(a, dtype), _packed(b, dtype)))


def _lies_by_rows(operand: Data, dtype: type[np.floating[Any]]) -> bool:
    """Whether it is a matrix that BLAS takes where it lies, untransposed."""
    if operand.dtype.type is not dtype or operand.ndim != 2:
        return False
    down, across = operand.strides
    return down > across == operand.itemsize and operand.shape[1] > 1


def multiply_integers(a: Data, b: Data) -> Data:
    """They go through floats, which is far quicker than NumPy's integer product."""
    if a.shape[-1] <= _EXACT_DEPTH:
        return multiply_floats(a, b).astype(np.int32)
    half = a.shape[-1] // 2
    first, second = (a[..., :half], b[..., :half, :]), (a[..., half:], b[..., half:, :])
    total: Data = multiply_integers(*first) + multiply_integers(*second)
    return total


def _packed(operand: Data, dtype: type[np.floating[Any]]) -> Data:
    """As BLAS takes it, with its axes in the same order. To copy and then convert is quicker than to go row by row."""
    if operand.dtype == dtype and min(operand.strides[-2:]) == operand.itemsize < max(operand.strides[-2:]):
        return operand
    has_gaps = not operand.flags.forc and reach(operand.shape, operand.strides) != operand.nbytes - operand.itemsize
    return (operand.copy("K") if has_gaps else operand).astype(dtype, copy=False)


def _contract(a: Data, b: Data) -> Data:
    """For stacks, NumPy makes the same call of BLAS for each pair of matrices."""
    if np.may_share_memory(a, b):  # BLAS would multiply a tile by its own transpose in another order.
        a = a.copy()
    is_turned = a.shape[-2] <= _FEW_ROWS and b.strides[-2] < b.strides[-1] and b.shape[-2] * b.shape[-1] > _LARGE
    product: Data = (b.swapaxes(-1, -2) @ a.swapaxes(-1, -2)).swapaxes(-1, -2) if is_turned else a @ b
    return product


class _Step(NamedTuple):
    """One product of each iteration. An operand is a stack with one matrix for each, or with one for all."""

    left: Data | Lazy
    right: Data | Lazy


class _Run:
    """Products that follow each other in a chain, and whose windows are at even distances.

    A sum of integers is the same in any order. So if those windows adjoin, they make one deeper product.
    """

    def __init__(self, steps: Sequence[_Step], distances: tuple[int, int] | None, dtype: Any) -> None:
        right, one = steps[0].right, _first(steps[0].right)
        self._dtype = np.float64 if dtype is np.float64 else np.float32
        is_one = dtype is np.int32 and distances == _adjoining(steps[0])
        self._left = _side_by_side([each.left for each in steps], is_one)
        if isinstance(right, Lazy):
            shape = (1, len(steps) * len(one), one.shape[1]) if is_one else (len(steps), *one.shape)
            self._right: Data | Lazy = _chained(right, shape, (distances or _adjoining(steps[0]))[1])
        else:
            self._right = (_packed(right, self._dtype) if len(right) == 1 else right)[:, None]
        if isinstance(self._left, np.ndarray) and len(self._left) == 1:
            self._left = self._left.astype(self._dtype, copy=False)

    def products(self, part: slice) -> Data:
        """By iteration and by step."""
        left = np.ascontiguousarray(_some(self._left, part), self._dtype)
        return _contract(left, _packed(_some(self._right, part), self._dtype))


def _chained(operand: Lazy, shape: Extents, distance: int) -> Lazy:
    memory, starts, one = operand.source
    chain: Data = np.ndarray(shape, one.dtype, memory, starts[0], (distance, *one.strides))
    return Lazy(Strided(memory, starts, chain), operand.dtype)


def _side_by_side(lefts: Sequence[Data | Lazy], as_one: bool) -> Data | Lazy:
    """The left operands of several steps, by iteration and by step. `as_one` joins the steps into one wide matrix."""
    first, (rows, depth) = lefts[0], _first(lefts[0]).shape
    if isinstance(first, Lazy):
        shape = (1, rows, len(lefts) * depth) if as_one else (len(lefts), rows, depth)
        return _chained(first, shape, _distance(first, lefts[1]) if lefts[1:] else first.source.first.nbytes)
    stacks = [np.asarray(each) for each in lefts]
    size, dtypes = max(map(len, stacks)), {each.dtype for each in stacks}
    extents = (size, rows, len(stacks), depth) if as_one else (size, len(stacks), rows, depth)
    whole = np.empty(extents, dtypes.pop() if len(dtypes) == 1 else np.float64)
    for step, each in enumerate(stacks):
        (whole.swapaxes(1, 2) if as_one else whole)[:, step] = each
    return whole.reshape(size, 1, rows, -1) if as_one else whole


def _some(operand: Data | Lazy, part: slice) -> Data:
    if isinstance(operand, np.ndarray):
        return operand if len(operand) == 1 else operand[part]
    return operand.source.one(part.start)[None] if part.stop == part.start + 1 else operand.source.gather(part)


def _runs(steps: Sequence[_Step], dtype: Any) -> Iterator[_Run]:
    run, distances, one = [steps[0]], None, _first(steps[0].right)
    longest = min(_MOST_CONVERTED // one.size, _EXACT_DEPTH // len(one) if dtype is np.int32 else len(steps))
    for step in steps[1:]:
        gaps = _distances(run[-1], step)
        if gaps is None or distances not in (None, gaps) or len(run) >= longest:
            yield _Run(run, distances, dtype)
            run, gaps = [], None
        run, distances = [*run, step], gaps
    yield _Run(run, distances, dtype)


def _distances(earlier: _Step, later: _Step) -> tuple[int, int] | None:
    """How far both operands move on; left ones that are stacks count as adjoining. None if they make no run."""
    are_stacks = not (isinstance(earlier.left, Lazy) or isinstance(later.left, Lazy))
    left = _adjoining(earlier)[0] if are_stacks else _distance(earlier.left, later.left)
    right = _distance(earlier.right, later.right)
    return (left, right) if left > 0 and right > 0 else None


def _adjoining(step: _Step) -> tuple[int, int]:
    """The distances to a next step that goes on where this one ends, along the depth of the product."""
    left, right = _first(step.left), _first(step.right)
    return left.shape[1] * left.strides[1], len(right) * right.strides[0]


def _distance(earlier: Data | Lazy, later: Data | Lazy) -> int:
    """How many bytes a window moves on. 0 unless that is all that differs, and the same in each iteration."""
    if not (isinstance(earlier, Lazy) and isinstance(later, Lazy)):
        return 0
    (memory, starts, first), other = earlier.source, later.source
    if other.memory is not memory or (first.dtype, first.strides) != (other.first.dtype, other.first.strides):
        return 0
    gaps: set[int] = set((other.starts - starts).tolist())
    return gaps.pop() if len(gaps) == 1 else 0


def _as_one_int8_product(steps: Sequence[_Step], size: int) -> tuple[Callable[[int], Data], Strided] | None:
    """Each iteration's left operand, and the right ones. None unless the steps adjoin and `card.int8` is quicker."""
    lefts, rights = zip(*steps, strict=True)
    right, one, rows = rights[0], _first(rights[0]), len(_first(lefts[0]))
    if not isinstance(right, Lazy) or {one.dtype, *(_first(each).dtype for each in lefts)} != {np.dtype(np.int8)}:
        return None
    if _work(steps) * size < _WORTH_A_THREAD or any(_distances(*x) != _adjoining(steps[0]) for x in pairwise(steps)):
        return None
    memory, starts, _ = right.source
    deep: Data = np.ndarray((len(steps) * len(one), one.shape[1]), np.int8, memory, starts[0], one.strides)
    if not int8.is_quicker(rows, deep):
        return None
    left = _side_by_side(lefts, True)
    return lambda item: _some(left, slice(item, item + 1))[0, 0], Strided(memory, starts, deep)


def _work(steps: Sequence[_Step]) -> int:
    """Of one iteration, in multiplications."""
    return _first(steps[0].right).size * len(steps) * (len(_first(steps[0].left)) + _PACKING)


class Accumulators(Varying):
    """`start` and the products of `steps`, summed in that order. They are computed when they are first needed."""

    __slots__ = ("_size", "_threads", "dtype", "shape", "start", "steps")

    is_stacked = True

    def __init__(self, batch: Speculation, shape: Extents, dtype: Any, start: Data | None, steps: list[_Step]) -> None:
        self._each, self._array, self._size, self._threads = None, None, batch.group.size, batch.threads
        self.shape, self.dtype, self.start, self.steps = shape, dtype, start, steps

    def __iter__(self) -> Iterator[Any]:
        return iter(self.array)

    def __len__(self) -> int:
        return self._size

    @property
    def array(self) -> Data:
        if self.steps:
            self._array, self.start, self.steps = self._compute().reshape(-1, *self.shape), None, []
        stack: Data = self._array
        return stack

    def take(self, positions: Data) -> Any:
        return Varying(self.array[positions])

    def to_store(self, later: dict[object, Any]) -> Data | None:
        """Many tiles are often multiplied by one weight in turn, so a product of INT8 waits for the others."""
        operands = self.steps and self.start is None and _as_one_int8_product(self.steps, self._size)
        if not operands:
            return self.array
        left, (memory, starts, deep) = operands
        key = id(memory), starts.tobytes(), deep.shape, deep.strides
        products: int8.Products = later.setdefault(key, int8.Products(operands[1]))
        return products.add(left, self.shape[-2]).reshape(-1, *self.shape)

    def takes(self, step: _Step) -> bool:
        """Whether the chain can go on with this product."""
        is_open = 0 < len(self.steps) < _LONGEST_CHAIN and isinstance(step.right, Lazy)
        return is_open and _first(self.steps[0].right).shape == _first(step.right).shape

    def _compute(self) -> Data:
        (*_, rows, columns), dtype = self.shape, self.dtype
        if operands := _as_one_int8_product(self.steps, self._size):
            products = int8.Products(operands[1])
            sums = products.add(operands[0], rows)
            products.compute(self._threads)
            return sums if self.start is None else sums + self.start.reshape(-1, rows, columns)
        work, result = _work(self.steps), np.empty((self._size, rows, columns), dtype)
        self._threads.multiplications += work * self._size
        is_shared = work * self._size >= _WORTH_A_THREAD and self._threads.multiplications >= _WORTH_A_POOL
        threads = self._threads if is_shared else Threads(1)
        runs = list(_runs(self.steps, dtype))
        together = max(1, _WORTH_A_CALL * len(runs) // work)

        def compute(number: int) -> None:
            part = slice(number * together, min((number + 1) * together, self._size))
            total = None if self.start is None else _some(self.start, part).reshape(-1, rows, columns)
            for run in runs:
                products = run.products(part).astype(dtype, copy=False)
                if total is not None:
                    products = products if len(products) >= len(total) else products.repeat(len(total), 0)
                    np.add(total, products[:, 0], out=products[:, 0])
                total = np.add.reduce(products, 1, dtype, initial=None) if products.shape[1] > 1 else products[:, 0]
            result[part] = total

        threads.map(compute, -(-self._size // together))
        return result


def multiplying(shape: Extents, depth: int, is_float: bool, origin: int) -> Form | None:
    """The batched form of a product, whose inputs are its operands, its addend and whether to leave that out.

    There is none for several matrices at once, nor where NumPy would not call BLAS for two matrices.
    """
    if set(shape[:-2]) - {1} or depth == 1 or (depth > _EXACT_DEPTH and not is_float):
        return None

    def form(batch: Speculation, left: Any, right: Any, addend: Any, fresh: Any) -> Any:
        if isinstance(fresh, Varying | Poison):
            return NotImplemented
        (left, undef), (right, spoilt) = _valid_part(left), _valid_part(right)
        step = _Step(_matrices(left), _matrices(right))
        if step.left is None or step.right is None or spoilt is not None:
            return NotImplemented
        (rows, across), (down, columns) = _first(step.left).shape, _first(step.right).shape
        if min(rows, columns) == 1 or not across == down == depth:
            return NotImplemented
        valid = *shape[:-2], rows, columns
        dtype: Any = np.int32 if not is_float else np.float64 if step.left.dtype.itemsize == 8 else np.float32
        padding, start, steps = origin, None, [step]
        if addend is not None and not fresh:
            if valid != shape and type(addend) is not Padded:
                return NotImplemented
            padding, (addend, earlier) = getattr(addend, "origin", origin), _valid_part(addend)
            undef = earlier if undef is None else undef if earlier is None else np.maximum(undef, earlier)
            if type(addend) is Accumulators and (addend.shape, addend.dtype) == (valid, dtype) and addend.takes(step):
                start, steps = addend.start, [*addend.steps, step]
            elif (start := _stack(addend)) is None or (start.shape[1:], start.dtype) != (valid, dtype):
                return NotImplemented
        chain = Accumulators(batch, valid, dtype, start, steps)
        # Small operands are in the caches now, so nothing is gained by waiting.
        sums = chain if isinstance(step.right, Lazy) else Varying(chain.array)
        return sums if valid == shape and undef is None else Padded(sums, shape, padding, undef)

    return form


def _first(operand: Data | Lazy) -> Data:
    first: Data = operand.source.first if isinstance(operand, Lazy) else operand[0]
    return first


def _valid_part(tile: Any) -> tuple[Any, Data | None]:
    """Its valid region, and the origin of each row of that, if some are undefined throughout. Else the tile itself."""
    if type(tile) is Padded:
        return tile.corners, tile.undef
    if not isinstance(tile, Partial):
        return tile, None
    data, undef = tile.corner()
    if tile.is_only_padded or not np.count_nonzero(undef := unbroadcast(undef)):
        return data, None
    return (data, undef.reshape(-1, 1)) if undef.shape[-1] == 1 else (tile, None)


def _stack(tile: Any) -> Data | None:
    return tile.array if isinstance(tile, Varying) else tile[None] if type(tile) is np.ndarray else None


def _matrices(tile: Any) -> Any:
    """An operand of a step, with no axes of 1 before its rows. None unless its rows or its columns are contiguous."""
    one: Any
    if type(tile) is Lazy:
        memory, starts, one = tile.source
        operand: Any = (
            tile if one.ndim == 2 else Lazy(Strided(memory, starts, one := one.reshape(one.shape[-2:])), tile.dtype)
        )
    elif (one := _stack(tile)) is None:
        return None
    else:
        operand = one = one.reshape(-1, *one.shape[-2:])
    return operand if min(one.strides[-2:]) == one.itemsize < max(one.strides[-2:]) else None
