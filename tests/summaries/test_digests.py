"""Comparing digests across devices and audits, on made-up logs."""

import random

import pytest

from opledger.storage.digests import PRIME, Counted, Message, Readback, Replica
from opledger.storage.rows import Call
from opledger.storage.streams import group_stream
from opledger.summaries.checks import agreement
from opledger.summaries.checks.agreement import Comparer, Entry, Holder
from opledger.summaries.tree import Errand, visit
from tests.simulator import Simulator


def asking(holders, sizes=None):
    def ask(method, *args):
        answer = visit(holders, Errand(method, args))
        if sizes is not None:
            sizes.append(len(repr(answer)))
        return answer

    return ask


def entry(digest):
    return Entry(0, digest, (0, 0, 0), None)


@pytest.mark.parametrize("seed", range(20))
def test_the_first_difference_among_numbers_that_all_hold_is_found(seed):
    rng, ranks = random.Random(seed), range(4)
    stream, holders = group_stream("0", ranks), [Holder(rank) for rank in ranks]
    logs = [
        {n: n + (rng.random() < 0.01) for n in range(60) if rng.random() < 0.9} for _ in holders
    ]
    shared = sorted(set.intersection(*map(set, logs)))
    expected = [n for n in shared if len({log[n] for log in logs}) > 1][:1]

    comparer, found, left = Comparer(), [], [list(log.items()) for log in logs]
    while any(left):  # Each audit cuts the logs at different places.
        for holder, rows in zip(holders, left, strict=True):
            for _ in range(min(rng.randrange(25), len(rows))):
                number, digest = rows.pop(0)
                holder.add(stream, number, entry(digest))
        found += comparer.compare(asking(holders))
    assert [each.number for each in found] == expected
    assert comparer.compared == len(shared)


def test_answers_do_not_grow_with_devices_or_digests():
    def largest(devices, digests):
        stream, sizes = group_stream("0", range(devices)), []
        holders = [Holder(rank) for rank in range(devices)]
        for rank, holder in enumerate(holders):
            for number in range(digests):
                holder.add(stream, number, entry(int(rank == 2 and number >= 3)))
        [found] = Comparer().compare(asking(holders, sizes))
        assert (found.number, list(found.sides.by_digest[1])) == (3, [2])
        return max(sizes[:-1])  # The last one lists ranks, in a compressed bitmap.

    assert largest(500, 40) < 1.5 * largest(4, 8)


def test_a_device_keeps_only_so_many_digests_that_others_lack(monkeypatch):
    monkeypatch.setattr(agreement, "HELD", 64)
    holder = Holder(0)
    for number in range(1000):
        holder.add("0@0,1", number, entry(0))
    [numbers] = map(agreement.BitMap64.deserialize, holder.held()["0@0,1"])
    assert 64 <= len(numbers) <= 72
    assert numbers.max() == 999


def codes(verdict):
    return [(finding.code, finding.devices) for finding in verdict.findings]


def test_replicas_are_compared_once_all_have_logged_and_verify_agrees(folder):
    sim = Simulator("ledger", 3)
    for rank in (0, 1):
        sim.event(rank, Replica("a.1/0@0-2", 3, 1, "cpu", 7 + rank))
    assert codes(sim.audit()) == []
    sim.event(2, Replica("a.1/0@0-2", 3, 1, "cpu", 7))
    assert codes(sim.audit()) == [("replica-drift", (1,))]
    assert codes(sim.close()) == []
    assert codes(sim.verify()) == [("replica-drift", (1,))]


def test_two_replicas_that_differ_are_both_named_and_other_kinds_of_device_are_not(folder):
    sim = Simulator("ledger", 2)
    for rank in sim.ranks:
        sim.event(rank, Replica("a.1/0@0,1", 1, 0, "cpu", rank))
        sim.event(rank, Replica("b.1/0@0,1", 1, 0, ("cpu", "cuda")[rank], rank))
    verdict = sim.close()
    assert codes(verdict) == [("replica-drift", (0, 1))]


@pytest.mark.parametrize(("links", "named"), [([(4, 2)], (2, 4)), ([(4, 2), (0, 4), (4, 5)], (4,))])
def test_an_all_to_alls_moments_name_the_rank_on_every_bad_link(folder, links, named):
    sim = Simulator("ledger", 6)
    ops = sim.collective("all_to_all", {rank: [] for rank in sim.ranks})
    sim.seal()  # A digest may be in a later segment than its call.
    for rank, op in ops.items():
        errors = [(1000 + s, s, d) for s, d in links if d == rank]
        weighted = [(e, e * (s + d), e * s * d) for e, s, d in errors] or [(0, 0, 0)]
        moments = tuple(-sum(column) % PRIME for column in zip(*weighted, strict=True))
        sim.event(rank, Message("0@0-5", op.seq, "cpu", 0, moments))
    assert codes(sim.close()) == [("corrupt-message", named)]


@pytest.mark.parametrize("shared", [False, True])
def test_a_corrupt_save_is_a_finding_unless_another_rank_wrote_that_path(folder, shared):
    sim = Simulator("ledger", 2)
    sim.event(0, Readback("save", "model.pt", wrong=1))
    assert codes(sim.audit()) == []
    sim.event(1, Readback("save", "model.pt" if shared else "other.pt", right=1))
    verdict = sim.audit()
    assert codes(verdict) == [("corrupt-save", (0,))] * (not shared)
    assert ("unchecked" in {gap.code for gap in verdict.conclusion.gaps}) == shared


def test_unexplained_bytes_are_reported_once_and_later_calls_do_not_excuse_them(folder):
    sim, size = Simulator("ledger", 2, kind="cpu"), 1 << 24

    def unexplained(verdict):
        gaps = verdict.conclusion.gaps
        return {gap.subject: gap.count for gap in gaps if gap.code == "unexplained-traffic"}

    def call():
        for rank in sim.ranks:
            sim.call(rank, Call("0@0,1", "all_reduce", "float32", size // 4))

    call()
    sim.event(0, Counted("NVLink", size, size))
    sim.event(1, Counted("NVLink", 2 * size, size))
    call()
    expected = {"sent over NVLink by rank 1": pytest.approx(size, rel=0.02)}
    assert unexplained(sim.audit()) == expected
    sim.event(1, Counted("NVLink", 3 * size, 2 * size))
    assert unexplained(sim.close()) == {}
