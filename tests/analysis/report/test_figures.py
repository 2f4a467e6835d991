"""What the page draws, against plain loops and cases worked out by hand."""

import random
from collections import Counter

import numpy as np
import pytest

from opledger.analysis.report.breakdown import breakdown, by_phase
from opledger.analysis.report.coverage import figures
from opledger.analysis.report.family import LANES, ROWS, family_tree
from opledger.analysis.report.lateness import lateness
from opledger.analysis.report.tally import SLOTS, DeviceTally
from opledger.analysis.report.traffic import traffic
from opledger.analysis.report.units import data, percent, short
from opledger.storage.rows import Call, Phase
from opledger.storage.streams import group_stream, pair_stream
from opledger.summaries import Checkpoint
from tests.analysis.report.logs import MS, START, Row, all_reduce, steps, tally_of


@pytest.mark.parametrize("seed", range(6))
def test_sums_are_exact_and_each_op_is_in_its_own_slot(seed):
    draw, logs, most = random.Random(seed), [], 1 << (63, 58)[seed % 2]
    for _ in range(3):
        times = sorted(draw.randrange(10 ** (2 + 2 * seed)) for _ in range(draw.randrange(90)))
        kinds = ("ab", ("float32", "int8"), ("", "M.x", "M.y"), list(Phase))
        logs.append([Row(t, draw.randrange(most), *map(draw.choice, kinds)) for t in times])
    tally = tally_of(logs, size=20)

    flops, ops = Counter(), np.zeros_like(tally.ops)
    for rank, rows in enumerate(logs):
        for row in rows:
            ops[rank, np.searchsorted(tally.edges, START + row.time, "right") - 1] += 1
            for column in ("op", "dtype", "module"):
                flops[column, getattr(row, column), row.phase] += row.flops
    total = sum(row.flops for rows in logs for row in rows)
    assert tally.by == flops
    assert by_phase(tally.by).total() == total
    assert (tally.ops == ops).all()
    assert len(tally.flops) <= SLOTS + 1
    assert tally.flops.sum() == pytest.approx(total)


def test_layers_are_summed_by_kind_and_nothing_is_lost_to_the_rest():
    flops = {("module", f"GPT.h.{n}.fc{k}", "forward"): k for n in range(12) for k in range(1, 14)}
    found = breakdown(flops | {("module", "", "other"): 1000, ("op", "mm", "other"): 7}, "module")
    assert found.prefix == "GPT.h.*."
    assert [(bar.name, bar.flops) for bar in found.bars[:2]] == [("", 1000), ("fc13", 156)]
    assert sum(bar.flops for bar in (*found.bars, found.rest)) == 1000 + sum(flops.values())
    assert len(found.bars) + found.others == 14


def test_only_repeated_blocks_are_summed():
    blocks = [f"Net.1.layers.{n}{part}" for n in range(6) for part in ("", ".mlp.0", ".mlp.2")]
    flops = {("module", name, "forward"): 1 for name in ("Net.0", *blocks, "Net.2")}
    assert {bar.name: bar.flops for bar in breakdown(flops, "module").bars} == {
        "0": 1,
        "1.layers.*": 6,
        "1.layers.*.mlp.0": 6,
        "1.layers.*.mlp.2": 6,
        "2": 1,
    }


def test_a_small_models_numbered_modules_stay_apart():
    flops = {("module", f"Sequential.{n}", "forward"): 9 - n for n in (0, 2)}
    assert [bar.name for bar in breakdown(flops, "module").bars] == ["0", "2"]


def stragglers(logs):
    return {each.device: each.microseconds / MS for each in lateness(tally_of(logs)).stragglers}


@pytest.mark.parametrize("count", [2, 3, 8])
def test_a_slow_rank_costs_its_delay_once_however_many_buckets_it_is_late_for(count):
    buckets = [all_reduce(range(count))] * 3
    logs = [steps([10, 11, 12], buckets)] * (count - 1) + [steps([60, 61, 62], buckets)]
    # Late from 10 to 62 ms of each step. The first call of all does not count.
    assert stragglers(logs) == {count - 1: 9 * 52 + 2}
    tally = tally_of(logs)
    shares = lateness(tally).behind
    assert not shares[:-1].any()
    assert shares[-1] @ np.diff(tally.edges) == pytest.approx((9 * 52 + 2) * MS)


def test_ranks_that_are_slow_in_different_parts_of_a_run_are_both_named():
    call, slow = all_reduce(range(5)), {1: range(1, 6), 3: range(6, 10)}
    logs = [
        [Row((100 * n + 40 * (n in slow.get(rank, ()))) * MS, call=call) for n in range(10)]
        for rank in range(5)
    ]
    assert stragglers(logs) == {1: 200, 3: 160}


def test_ranks_that_only_pass_a_delay_on_are_not_named():
    """Tensor parallel pairs, and then data parallel groups. Rank 5 holds up its partner."""
    logs = [
        steps(
            [70 if rank == 5 else 10, 75 if rank in (4, 5) else 15],
            [all_reduce([rank & ~1, rank | 1], f"t{rank // 2}"), all_reduce(range(rank % 2, 8, 2))],
        )
        for rank in range(8)
    ]
    assert list(stragglers(logs)) == [5]


def test_a_pipeline_stage_that_waited_for_the_slow_one_is_not_named():
    logs = []
    for replica in range(3):
        first, delay = 2 * replica, 60 * (replica == 1)
        stream = pair_stream("0", first, first + 1, 0)
        send, receive = (Call(stream, "message", gives=gives) for gives in (True, False))
        logs.append(steps([40 + delay, 90 + delay], [send, all_reduce([0, 2, 4], "a")]))
        logs.append(steps([2, 90 + delay], [receive, all_reduce([1, 3, 5], "b")]))
    assert list(stragglers(logs)) == [2]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param([0] * 10, [2] * 10, id="a clock 2 ms ahead"),
        pytest.param([0] * 10, [19] + [0] * 9, id="a late start"),
        pytest.param([0] * 10, [0] * 5 + [19, 19, 0, 0, 0], id="a hiccup"),
        pytest.param([0, 15] * 5, [15, 0] * 5, id="each late in turn"),
    ],
)
def test_no_straggler_is_named_for(first, second):
    call = all_reduce(range(2))
    logs = [
        [Row((20 * step + delay) * MS, call=call) for step, delay in enumerate(delays)]
        for delays in (first, second)
    ]
    assert stragglers(logs) == {}


def made(calls):
    return [DeviceTally(calls=Counter(own)) for own in calls]


@pytest.mark.parametrize(
    ("kind", "root", "givers", "expected"),
    [
        ("all_reduce", None, (0, 1, 2), [[0, 80, 80], [80, 0, 80], [80, 80, 0]]),
        ("all_gather", None, (0, 1, 2), [[0, 40, 40], [40, 0, 40], [40, 40, 0]]),
        ("reduce_scatter", None, (0, 1, 2), [[0, 40, 40], [40, 0, 40], [40, 40, 0]]),
        ("broadcast", 1, (1,), [[0, 0, 0], [120, 0, 120], [0, 0, 0]]),
        ("scatter", 0, (0,), [[0, 120, 120], [0, 0, 0], [0, 0, 0]]),
        ("reduce", 2, (0, 1, 2), [[0, 0, 120], [0, 0, 120], [0, 0, 0]]),
        ("gather", 0, (0, 1, 2), [[0, 0, 0], [120, 0, 0], [120, 0, 0]]),
        ("barrier", None, (), [[0, 0, 0]] * 3),
    ],
)
def test_two_calls_of_60_bytes_send(kind, root, givers, expected):
    calls = [[Call("0@0-2", kind, "bfloat16", 30, root, gives=r in givers)] * 2 for r in range(3)]
    found = traffic(made(calls))
    assert found.matrix.tolist() == expected
    assert (found.sent[kind], found.calls, found.unsized) == (np.sum(expected), {kind: 6}, set())


def test_messages_and_all_to_alls_go_where_they_say():
    exchange = [Call("e@0,2", "all_to_all", gives=True, sends=sizes) for sizes in ((1, 2), (3, 4))]
    send, receive = (Call("0@1>0#0", "message", "int8", 7, gives=g) for g in (True, False))
    found = traffic(made([[exchange[0], receive], [send], [exchange[1]]]))
    assert found.matrix.tolist() == [[0, 0, 2], [7, 0, 0], [3, 0, 0]]


def test_calls_that_do_not_say_what_went_where_are_not_guessed():
    kinds = {"0@0,1": "broadcast", "1@0,1": "all_to_all", "0:alone@0": "message", "0@0-9": "x"}
    calls = [Call(stream, kind, "int8", 8, gives=True) for stream, kind in kinds.items()]
    found = traffic(made([calls, []]))
    assert (found.unsized, found.matrix.sum()) == (set(kinds.values()), 0)


def test_bands_of_ranks_hold_all_that_the_ranks_sent():
    groups = [range(rank - rank % 10, rank - rank % 10 + 10) for rank in range(300)]
    calls = [[Call(group_stream("t", g), "all_gather", "int8", 10, gives=True)] for g in groups]
    expected = np.zeros((75, 75))
    for rank, group in enumerate(groups):
        for peer in set(group) - {rank}:
            expected[rank // 4, peer // 4] += 1
    found = traffic(made(calls))
    assert (found.band, found.matrix.tolist()) == (4, expected.tolist())


def saved(run, number, spans, parents=(), time=0):
    return Checkpoint(run, number, None, time, (0,), (), spans, {}, parents=tuple(parents))


def drawn_parents(family):
    """Follow each row's lines up to the dots that they start from."""
    owners, parents = {}, {}
    for row in family.rows:
        assert row.above == sorted(owners)
        assert row.lane not in set(row.above) - set(row.joins)
        parents[row.saved.name] = {owners[lane] for lane in row.joins}
        owners = {lane: (owners | {row.lane: row.saved.name})[lane] for lane in row.below}
    return parents


@pytest.mark.parametrize("seed", range(20))
def test_the_lines_lead_from_each_checkpoint_to_its_parents_whatever_the_clocks_say(seed):
    draw, family = random.Random(seed), []
    for run in range(11):
        parents = draw.sample([c.name for c in family], min(len(family), draw.randrange(4)))
        family.append(saved(f"r{run}", 1, {}, parents, draw.randrange(100)))
    assert drawn_parents(family_tree(family)) == {c.name: set(c.parents) for c in family}


def test_a_save_goes_on_from_the_latest_one_whose_lineage_it_holds():
    spans = [((0, 10),), ((0, 20),), ((0, 10), (20, 30)), ((30, 40),)]
    family = [saved("r", n, {"r/tensor_math": own}) for n, own in enumerate(spans, 1)]
    assert drawn_parents(family_tree(family)) == {
        "r/1": set(),
        "r/2": {"r/1"},
        "r/3": {"r/1"},  # A rollback.
        "r/4": set(),  # Another model.
    }


def test_a_long_line_is_folded_around_forks_and_what_must_be_kept():
    line = [saved("r", n, {"r/tensor_math": ((0, n),)}, time=n) for n in range(1, 5001)]
    family = family_tree([*line, saved("s", 1, {}, ["r/100"], 9000)], keep={"r/4000"})
    assert [(row.saved.name, row.skipped) for row in family.rows] == [
        *(("r/1", 0), ("r/100", 98), ("r/4000", 3899), ("r/5000", 999), ("s/1", 0))
    ]


def test_a_family_too_large_to_draw_says_what_is_left_out():
    roots = [saved(f"r{n}", 1, {}, time=n) for n in range(ROWS + 50)]
    family = family_tree([*roots, saved("soup", 1, {}, [c.name for c in roots], 999)])
    assert (len(family.rows), family.left_out, family.lanes) == (ROWS, 51, LANES)
    assert len(family.rows[-1].loaded) == len(roots)


def test_every_figure_of_a_check_is_shown_under_its_check():
    checks = {
        "tcp_bytes_sent": 2500,
        "calls": 1200,
        "new_kind": 0,
        "snapshots": 3,
        "spot_checks": 9,
    }
    assert figures(checks) == {
        "Snapshots": {"Snapshots of parameters and optimizer state": "3"},
        "Traffic": {"Calls that moved data": "1,200", "Counted as sent over TCP": "2.5 kB"},
        "Other": {"New kind": "0"},
    }


def test_rounding_never_reads_as_none_or_all():
    shares = [percent(part, 10**25) for part in (0, 1, 10**24, 10**25 - 1, 10**25, 10**25 + 1)]
    assert shares == ["0%", "<0.1%", "10.0%", ">99.9%", "100%", ">100%"]
    assert [short(n) for n in (999_999, 21_519_174_144, 10**25)] == ["999,999", "2.15e10", "1e25"]
    assert [data(n) for n in (999, 999_999, 1_234_000)] == ["999 B", "1 MB", "1.23 MB"]
