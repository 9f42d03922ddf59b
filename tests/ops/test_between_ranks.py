"""The ops for several cards, against torch."""

from functools import partial

import pytest
import rankkit
import torch
from opkit import covers, run_wide
from rankkit import ARGUMENTS, TO_EACH, X, copy, on_card

kernel, launch = (partial(each, then=run_wide) for each in (rankkit.kernel, rankkit.launch))

TELL, HEAR = "pld.system.notify(cells, ahead, [0, 0], 1, op=ADD)", "pld.system.wait(cells, [0, 0], 1, cmp=GE)"
STAGE = "pl.tile.create([4, 16], dtype=pl.FP32)"
FILL, SHOW = copy("x", "data"), copy("data", "out")


@covers("pld.world_size", "pld.alloc_window_buffer", "pld.window", "pld.get_comm_ctx", "pld.rank", "pld.nranks")
@pytest.mark.parametrize(
    "send",
    [
        pytest.param(
            "pld.remote_store(pl.load(x, [0, 0], [4, 16]), data, ahead, [0, 0])", marks=covers("pld.remote_store")
        ),
        pytest.param("pld.tensor.put(data, ahead, x, atomic=pld.AtomicType.Add)", marks=covers("pld_tensor.put")),
        pytest.param(f"pld.tile.put(data, ahead, x, {STAGE})", marks=covers("pld_tile.put")),
    ],
)
@covers("pld_system.notify", "pld_system.wait")
def test_sending_to_a_peer(send):
    kernel(send, TELL, HEAR, SHOW, ranks=3).gives(X[:3].roll(1, 0))


@pytest.mark.parametrize(
    "fetch",
    [
        pytest.param(
            "pl.store(pld.remote_load(data, ahead, [0, 0], [4, 16]), [0, 0], out)", marks=covers("pld.remote_load")
        ),
        pytest.param("pld.tensor.get(out, ahead, data, [0, 0], [0, 0], [4, 16])", marks=covers("pld_tensor.get")),
        pytest.param(f"pld.tile.get(out, ahead, data, {STAGE})", marks=covers("pld_tile.get")),
    ],
)
@covers("pld_tensor.barrier")
def test_fetching_from_a_peer(fetch):
    kernel(FILL, "pld.tensor.barrier(cells)", fetch, ranks=3).gives(X[:3].roll(-1, 0))


@covers("pld_system.defer_wait")
def test_a_deferred_wait_holds_back_the_tasks_that_follow_it():
    card = f"""
        with pl.at(level=pl.Level.CORE_GROUP) as heard:
            pld.system.defer_wait(cells, [0, 0], 1, cmp=GE)
        with pl.manual_scope():
            with pl.at(level=pl.Level.CORE_GROUP, deps=[heard]):
                {SHOW}
            with pl.at(level=pl.Level.CORE_GROUP):
                pld.tensor.put(data, ahead, x)
                {TELL}
    """
    launch(on_card("card", card)).gives(X[:2].flip(0))


@covers("pld_tensor.allreduce")
@pytest.mark.parametrize(("op", "reduce"), [("Sum", torch.sum), ("Max", torch.amax), ("Prod", torch.prod)])
@pytest.mark.parametrize(("mode", "cells"), [("mesh", "[3, 1]"), ("ring", "[4, 3]")])
def test_allreduce(op, reduce, mode, cells):
    call = f"pld.tensor.allreduce(data, cells, op=pld.ReduceOp.{op}, mode={mode!r})"
    kernel(FILL, call, SHOW, ranks=3, cells=cells).gives(reduce(X[:3], 0))


def test_a_collective_leaves_its_signal_fit_for_the_next():
    twice = "for turn in pl.range(2):\n    pld.tensor.allreduce(data, cells)"
    kernel(FILL, twice, SHOW, ranks=4).gives(4 * X[:4].sum(0))


def test_only_a_kernel_can_ask_for_its_rank():
    asks = "mine = pld.rank(pld.get_comm_ctx(data))"
    launch(on_card("card", asks)).finds("syntax", asks, "belongs in a kernel")


def on_the_host(name, options=""):
    ranks = "for r in pl.range(pld.world_size()):\n    "
    cells = f", pld.window(cells_bytes, [N, 3], dtype=pl.INT32), {options}" if options else ""
    call = f"pld.tensor.{name}(pld.window(data_bytes, [4, 16], dtype=pl.FP32){cells})"
    host = f"{ranks}{TO_EACH}\n{call}\n{ranks}{TO_EACH.replace('card', 'last')}"
    at = "with pl.at(level=pl.Level.CORE_GROUP):\n    "
    first = on_card("card", at + FILL).replace("pl.Out[Rows]", "Rows")
    return launch(first, on_card("last", at + SHOW), host=host, ranks=4, cells="[N, 3]")


def test_a_collective_on_the_host():
    on_the_host("allreduce").gives(X[:4].sum(0))


def test_a_collective_on_the_host_needs_a_column_of_its_signal_for_each_core():
    on_the_host("broadcast", "root=1, core_num=2").gives(X[1])
    on_the_host("reduce_scatter", "core_num=4").finds("syntax", "reduce_scatter", "[ranks, 4]")


@covers("pld_tensor.broadcast")
def test_broadcast():
    kernel(FILL, "pld.tensor.broadcast(data, cells, root=2)", SHOW, ranks=3).gives(X[2])


@covers("pld_tensor.reduce_scatter")
@pytest.mark.parametrize(("op", "reduce"), [("Sum", torch.sum), ("Min", torch.amin)])
def test_reduce_scatter(op, reduce):
    expected = X[:4].clone()
    expected[range(4), range(4)] = reduce(X[:4], 0)
    kernel(FILL, f"pld.tensor.reduce_scatter(data, cells, op=pld.ReduceOp.{op})", SHOW, ranks=4).gives(expected)


@covers("pld_tensor.allgather")
def test_allgather():
    work = on_card("work", "pld.tensor.allgather(x, data, cells)", SHOW, kind="InCore")
    card = on_card("card", f"self.work(pl.slice(x, [1, 16], [1, 0]){ARGUMENTS[1:]})")
    launch(work.replace("x: Rows", "x: pl.Tensor[[1, 16], pl.FP32]"), card, ranks=4).gives(X[:4, 1])


@covers("pld_tensor.all_to_all")
def test_all_to_all():
    kernel("pld.tensor.all_to_all(x, data, cells)", SHOW, ranks=4).gives(X[:4].transpose(0, 1))


@covers("pld_tensor.all_to_all_v")
def test_all_to_all_v_tells_each_rank_how_many_rows_matter():
    card = """
        sizes = pl.create_tensor([2, 1], dtype=pl.INT32)
        with pl.at(level=pl.Level.CORE_GROUP):
            for peer in pl.range(2):
                pl.write(sizes, [peer, 0], pl.cast(me + peer, pl.INT32))
            pld.tensor.all_to_all_v(x, data, cells, sizes, counts)
            pl.store(pl.tile.full([4, 16], dtype=pl.FP32, value=0.0), [0, 0], out)
            for sender in pl.range(2):
                for row in pl.range(2 * sender, 2 * sender + pl.cast(pl.read(counts, [sender, 0]), pl.INDEX)):
                    pl.store(pl.load(data, [row, 0], [1, 16]), [row, 0], out)
    """
    matters = torch.tensor([[0, 0, 1, 0], [1, 0, 1, 1]])[..., None]
    arrived = X[:2].view(2, 2, 2, 16).transpose(0, 1).reshape(2, 4, 16) * matters
    launch(on_card("card", card)).gives(arrived)
    every_row = card.replace("pl.cast(pl.read(counts, [sender, 0]), pl.INDEX)", "2")
    traced = []
    got = launch(on_card("card", every_row), then=lambda _, done: traced.extend(done.trace("out", (0, 0, 0))))
    got.gives(arrived)  # The others are still the window's zeros.
    assert traced[0].code == "mismatch.pypto-version" and "only the rows that it counts" in traced[0].message


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        ("pld.system.notify(x, ahead, [0, 0], 1, op=ADD)", "syntax", "must be a window"),
        ("pld.system.wait(data, [0, 0], 1, cmp=GE)", "dtype", "must hold INT32"),
        ("pld.system.notify(cells, me + 1, [0, 0], 1, op=ADD)", "out-of-bounds", "there is no peer 2"),
        ("pld.system.notify(cells, ahead, [me + 1, 0], 1, op=ADD)", "out-of-bounds", "on rank 1"),
        ("pld.tensor.put(data, ahead, x, [0, 0])", "syntax", "together"),
        ("pld.tensor.put(data, ahead, x, [me, 0], [0, 0], [4, 16])", "out-of-bounds", "'data'"),
        ("pld.tensor.allreduce(data)", "syntax", "needs a `signal`"),
        ("pld.tensor.allreduce(data, cells, mode='ring')", "syntax", "of a ring"),
        ("pld.tensor.broadcast(data, cells, root=0, core_num=2)", "syntax", "on the host takes several cores"),
        ("pld.tensor.all_to_all(x, data, cells)", "syntax", "a row for each rank"),
        ("count = pld.world_size()", "syntax", "belongs in a host orchestrator"),
    ],
)
def test_a_wrong_call(call, kind, words):
    kernel(call, copy("x", "out")).finds(kind, call, words)


def in_turn(*kernels):
    blocks = ("with pl.at(level=pl.Level.CORE_GROUP):\n    " + "\n    ".join(lines) for lines in kernels)
    return on_card("card", *blocks)


@covers("pld_tensor.put_async", "pld_tensor.get_async")
def test_an_asynchronous_transfer_is_done_when_its_task_ends():
    gets, swapped = "more = pld.tensor.get_async(more, ahead, data)", X[:2].flip(0)
    launch(in_turn([FILL, TELL, HEAR, gets], [copy("more", "out")]), arch="a5").gives(swapped)
    puts = "data = pld.tensor.put_async(data, ahead, x)"
    launch(in_turn([puts], [copy("data", "more"), TELL], [copy("more", "out")]), arch="a5").finds("race", "", "'data'")
    launch(in_turn([puts], [copy("x", "out")]), arch="a5").gives(X[:2])
    launch(in_turn([FILL, TELL, HEAR, gets, copy("more", "out")]), arch="a5").gives(torch.zeros(1))
    launch(in_turn([gets])).finds("unsupported", "get_async", "only a5")


def test_a_collective_in_a_cards_orchestrator_is_a_task():
    gathers = 'data = pld.tensor.allgather(x[0:1, :], data, cells, engine="ccu")'
    shows = f"with pl.at(level=pl.Level.CORE_GROUP):\n    {SHOW}"
    launch(on_card("card", gathers, shows), ranks=4, arch="a5").gives(X[:4, 0])
    kernel(gathers.replace("x[0:1, :]", "pl.tensor.view(x, [1, 16])"), ranks=4, arch="a5").finds(
        "syntax", "allgather", "in a kernel"
    )


INDEXED = """
    index = pl.create_tensor([2, 2], dtype=pl.INT32)
    got = pl.create_tensor([2, 1], dtype=pl.INT32)
    with pl.at(level=pl.Level.CORE_GROUP):
        for peer in pl.range(2):
            pl.write(counts, [peer, 0], pl.cast(me + peer, pl.INT32))
            for slot in pl.range(2):
                pl.write(index, [peer, slot], pl.cast(3 - peer - 2 * slot, pl.INT32))
    data = pld.tensor.indexed_all_to_all_v(x, data, cells, counts, got, index)
    with pl.at(level=pl.Level.CORE_GROUP):
        pl.store(pl.add(pl.load(data, [0, 0], [4, 16]), pl.cast(pl.read(got, [1, 0]), pl.FP32)), [0, 0], out)
"""


@covers("pld_tensor.indexed_all_to_all_v")
def test_indexed_all_to_all_v_sends_the_rows_that_are_listed():
    def changed(old="", new="", arch="a5"):
        return launch(on_card("card", INDEXED.replace(old, new)), arch=arch, cells="[N, 16]")

    none = torch.zeros(16)
    rows = [torch.stack([none, none, X[1, 3], none]) + 1, torch.stack([X[0, 2], none, X[1, 2], X[1, 0]]) + 2]
    changed().gives(torch.stack(rows))
    changed("me + peer", "me + peer + 1").finds("out-of-bounds", "indexed_all_to_all_v", "from 0 to 2, not 3")
    changed("3 - peer", "4 - peer").finds("out-of-bounds", "indexed_all_to_all_v")
    changed("[2, 2]", "[2, 4]").finds("signature", "indexed_all_to_all_v", "2 ranks need")
    changed("counts, got", "counts, counts").finds("syntax", "indexed_all_to_all_v", "different tensors")
    changed(arch="a2a3").finds("unsupported", "indexed_all_to_all_v", "only a5")


@covers("pld.num_workers")
def test_a_hosts_workers_are_its_cards():
    host = "for r in pl.range(pld.num_workers()):\n    self.card(x[r], out[r], WINDOWS, device=r)"
    launch(in_turn([copy("x", "out")]), host=host, ranks=3).gives(X[:3])


def test_a_deferred_allgather_is_done_when_its_task_ends():
    gathers = "pld.tensor.allgather(pl.tensor.subview(x, [1, 16], [0, 0]), data, cells, defer=True)"
    launch(in_turn([gathers], [gathers], [SHOW]), ranks=4).gives(X[:4, 0])
    assert {each.kind for each in launch(in_turn([gathers, SHOW]), ranks=4).findings} == {"race"}
    launch(on_card("card", gathers), ranks=4).finds("syntax", "allgather", "with `defer`")
