"""What is concluded from tiles that lie side by side, against the sets of their bytes."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.card.access_index import AccessIndex
from harness.card.graph import Agent, Graph
from harness.card.memory import Access, Buffer, View
from harness.card.undefined import OriginMap

SIZE = 96  # Elements of two bytes.
LAYOUTS = st.tuples(st.integers(1, 3), st.integers(1, 4), st.sampled_from([1, 2, 4, 6, 8, 12]), st.integers(1, 2))
seeded = settings(max_examples=400, derandomize=True, deadline=None, database=None)


@st.composite
def windows(draw):
    """Nearly all have one layout. They start anywhere, so some run into the next row, and some share bytes."""
    buffer, usual, found = Buffer("x", np.zeros(SIZE, np.int16), None), draw(LAYOUTS), []
    for _ in range(draw(st.integers(2, 8))):
        rows, columns, down, across = usual if draw(st.integers(0, 9)) else draw(LAYOUTS)
        on_grid = draw(st.integers(0, 2)) * rows * down + draw(st.integers(0, 3)) * columns * across
        start = (on_grid if draw(st.integers(0, 5)) else draw(st.integers(0, 40))) % 60
        if rows == 1 or down >= columns * across or (down, across) == (1, 2) == (1, rows):  # No element is there twice.
            data = np.ndarray((rows, columns), np.int16, buffer.data, 2 * start, (2 * down, 2 * across))
            found.append(View(buffer, data, 2 * start))
    return found


def elements(view):
    return set((view.addresses() // 2).ravel().tolist())


@seeded
@given(windows())
def test_an_unordered_access_is_found_exactly_when_it_shares_a_byte(views):
    graph = Graph()
    log = [Access("write", view, Agent(graph.task(set())), None, None) for view in views[:1]]
    index = AccessIndex(log, graph, 2 * SIZE) if log else None
    for view in views[1:]:
        agent = Agent(graph.task(set()))
        assert set(index.unordered(agent, view, False)) == {x for x in log if elements(x.view) & elements(view)}
        log.append(Access("write", view, agent, None, None))


@seeded
@given(windows(), st.integers(0, 8))
def test_stores_define_their_elements_and_no_others(views, looked_at):
    origins, defined = OriginMap(2 * SIZE, 7), set()
    for number, view in enumerate(views):
        origins.define(view.start, view.data)
        defined |= elements(view)
        assert origins.undefined_bytes == 2 * (SIZE - len(defined))
        if number in (looked_at, len(views) - 1):
            assert origins.get(0, view.buffer.data).tolist() == [0 if n in defined else 7 for n in range(SIZE)]
