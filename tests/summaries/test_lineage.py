import random
from collections import Counter

import pytest

from opledger.audit import witness
from opledger.storage.chain import Chain
from opledger.storage.rows import Call, Rename, Written
from opledger.summaries import sweep
from tests.simulator import Simulator, ancestors, by_category


def random_run(sim, rng, earlier=()):
    """Random ops, calls, saves and loads, with audits at uneven cuts."""
    live = [[sim.op(rank, flops=rng.randrange(9))] for rank in sim.ranks]

    def pick(rank, most):
        # Mostly recent ops, as in training, and now and then an old one.
        pool = live[rank] if rng.random() < 0.15 else live[rank][-4:]
        return rng.sample(pool, rng.randint(1, min(most, len(pool))))

    times = [sim.now()]
    audited = 0
    for _ in range(rng.randint(100, 250)):
        rank, roll = rng.choice(sim.ranks), rng.random()
        if roll < 0.62:
            category = rng.choice(["tensor_math", "elementwise", "reduction"])
            flops = rng.choice([0, rng.randrange(1000), rng.randrange(1 << 62)])
            inputs = pick(rank, 3) if rng.random() < 0.9 else []
            live[rank].append(sim.op(rank, inputs, flops, category, training=rng.random() < 0.5))
        elif roll < 0.74:
            members = rng.sample(sim.ranks, rng.randint(1, len(sim.ranks)))
            kind = rng.choice(["all_reduce", "broadcast", "reduce"])
            root = None if kind == "all_reduce" else members[0]
            made = sim.collective(kind, {member: pick(member, 2) for member in members}, root)
            for member, op in made.items():
                live[member].append(op)
        elif roll < 0.81 and (other := rng.choice(sim.ranks)) != rank:
            live[other].append(sim.send(pick(rank, 1)[0], other, tag=rng.randrange(2)))
        elif roll < 0.90:
            sim.save(pick(rank, 4))
        elif roll < 0.93 and (saves := [*earlier, *sim.saves]):
            live[rank].append(sim.load(rank, rng.choice(saves)))
        elif roll < 0.97:
            sim.seal(rank)
        else:
            audited = max(audited, rng.choice(times[-20:]))
            later = [time for time in times if time >= audited]
            sim.audit(audited, cuts=[rng.choice(later) for _ in sim.ranks])
        times.append(sim.now())
    sim.close()


@pytest.mark.parametrize("seed", range(40))
def test_lineage_equals_a_brute_force_search_across_runs(tmp_path, seed):
    rng = random.Random(seed)
    earlier = []
    for _ in range(rng.randint(1, 3)):
        sim = Simulator(tmp_path, rng.randint(1, 4))
        random_run(sim, rng, earlier)
        earlier += sim.saves
        everything = [op for ops in sim.ops for op in ops]
        checkpoints = sim.history().checkpoints()
        assert [c.lineage._asdict() for c in checkpoints] == [
            by_category(ancestors(save)) for save in sim.saves
        ]
        for checkpoint, save in zip(checkpoints, sim.saves, strict=True):
            assert checkpoint.executed[sim.run] == sum(
                o.flops for o in everything if o.time <= save.time
            )
            assert checkpoint.ceiling >= checkpoint.lineage.total
        assert not [gap for gap in sim.history().gaps() if gap.code != "unclaimed-flops"]
    assert sim.verify().findings == []


@pytest.mark.parametrize("seed", range(10))
def test_unclaimed_flops_equal_a_brute_force_count_on_one_device(tmp_path, seed):
    sim = Simulator(tmp_path, 1)
    random_run(sim, random.Random(seed))
    claimed = set().union(*map(ancestors, sim.saves))
    lost = [
        o for o in sim.ops[0] if o.training and o.category == "tensor_math" and o not in claimed
    ]
    assert [c.unclaimed for c in sim.history().checkpoints()] == [
        sum(op.flops for op in lost if op.seq < save.seq) for save in sim.saves
    ]


def test_work_that_goes_to_another_device_and_back_counts_once(tmp_path):
    sim = Simulator(tmp_path, 2)
    mine = sim.op(0, flops=2000)
    reply = sim.send(sim.op(1, [sim.send(mine, 1)], 1000), 0)
    sim.save([sim.op(0, [mine, reply])])
    assert sim.close().conclusion.checkpoints[0].lineage.total == 3000


def test_evaluation_is_in_the_ceiling_and_not_in_the_lineage(tmp_path):
    sim = Simulator(tmp_path, 2)
    weights = sim.train(2)
    sim.op(1, [weights[1]], flops=500)
    sim.save([weights[0]])
    sim.op(0, [weights[0]], flops=70_000)
    (saved,) = sim.close().conclusion.checkpoints
    assert (saved.lineage.tensor_math, saved.ceiling, saved.unclaimed) == (4000, 4540, 0)


def test_a_rank_that_is_a_step_ahead_of_the_saver_has_nothing_unclaimed(tmp_path):
    sim = Simulator(tmp_path, 2)
    weights = sim.train(2)
    sim.op(1, [weights[1]], 1000, training=True)
    sim.save([weights[0]])
    assert sim.close().conclusion.checkpoints[0].unclaimed == 0


def test_a_lost_edge_to_another_rank_shows_as_unclaimed(tmp_path):
    sim = Simulator(tmp_path, 2)
    grads = [sim.op(rank, flops=1000, training=True) for rank in sim.ranks]
    reduced = sim.collective("all_reduce", {0: [grads[0]], 1: []})
    sim.save([reduced[0]])
    sim.close()
    (saved,) = sim.history().checkpoints()
    assert (saved.lineage.total, saved.unclaimed) == (1000, 1000)
    assert [gap.code for gap in sim.history().gaps()] == ["unclaimed-flops"]


def test_what_a_later_checkpoint_claims_is_not_unclaimed(tmp_path):
    sim = Simulator(tmp_path, 1)
    one, other = (sim.op(0, flops=flops, training=True) for flops in (100, 30))
    sim.save([one])
    assert sim.audit().conclusion.checkpoints[0].unclaimed == 30
    sim.save([other])
    sim.close()
    assert [saved.unclaimed for saved in sim.history().checkpoints()] == [0, 0]


def test_each_op_is_walked_twice_however_many_checkpoints_follow(tmp_path, monkeypatch):
    walked = []
    mark = sweep.Sweeper._mark
    monkeypatch.setattr(
        sweep.Sweeper, "_mark", lambda *args: (walked.append(len(args[-2])), mark(*args))[1]
    )
    sim = Simulator(tmp_path, 2)
    frozen, weights = sim.op(0, flops=5), None
    for _ in range(30):
        weights = sim.train(4, weights)
        loss = sim.op(0, [weights[0]], 1, "reduction")
        sim.save([weights[0], frozen, loss])
    last = sim.close().conclusion.checkpoints[-1]
    assert last.lineage._asdict() == by_category(ancestors(sim.saves[-1]))
    assert sum(walked) <= 2 * sum(map(len, sim.ops))


def test_totals_beyond_64_bits_are_exact(tmp_path):
    sim = Simulator(tmp_path, 2)
    sim.save([sim.train(8, flops=(1 << 62) + 1)[0]])
    sim.close()
    assert sim.history().checkpoints()[0].lineage.tensor_math == (1 << 66) + 16
    assert sim.verify().ok


def test_a_merge_counts_the_shared_ancestor_once(tmp_path):
    def run(parents, flops):
        sim = Simulator(tmp_path, 1)
        saved = sim.save([sim.op(0, [sim.load(0, parent) for parent in parents], flops)])
        return saved, sim.close().conclusion.checkpoints[0]

    base, _ = run([], 1000)
    (left, a), (right, b) = run([base], 200), run([base], 30)
    _, merged = run([left, right], 4)
    assert (merged.lineage.total, merged.ceiling) == (1234, 1234)
    assert set(merged.parents) == {a.name, b.name}


def test_work_hidden_from_a_lineage_stays_in_the_ceiling_after_a_resume(tmp_path):
    first = Simulator(tmp_path, 1)
    first.op(0, flops=9000)
    saved = first.save([first.op(0, flops=1)])
    first.close()
    second = Simulator(tmp_path, 1)
    second.load(0, saved)
    second.save([second.op(0, flops=20)])
    (resumed,) = second.close().conclusion.checkpoints
    assert (resumed.lineage.total, resumed.ceiling, resumed.parents) == (20, 9021, ())


def test_of_checkpoints_with_the_same_bytes_the_largest_ceiling_is_the_parent(tmp_path):
    sim = Simulator(tmp_path, 1)
    sim.save([sim.op(0, flops=1)], content=b"same")
    saved = sim.save([sim.op(0, flops=50)], content=b"same")
    sim.save([sim.load(0, saved)])
    first, second, child = sim.close().conclusion.checkpoints
    assert (child.parents, child.alike) == ((second.name,), (first.name,))


def test_an_unknown_file_makes_its_descendants_lower_bounds(tmp_path):
    sim = Simulator(tmp_path, 1)
    tuned = sim.save([sim.op(0, [sim.load(0, path="downloaded.pt")], 7)])
    sim.save([sim.op(0, [sim.load(0, tuned)], 1)])
    sim.save([sim.op(0, flops=2)])
    conclusion = sim.close().conclusion
    assert [saved.at_least for saved in conclusion.checkpoints] == [True, True, False]
    assert [(gap.code, gap.subject) for gap in conclusion.gaps] == [
        ("unknown-ancestry", "downloaded.pt")
    ]


def test_saving_from_a_call_that_a_member_has_not_made_is_a_gap(tmp_path):
    sim = Simulator(tmp_path, 2)
    sim.save([sim.call(0, Call("0@0,1", "all_reduce", gives=True, takes=True))])
    assert [gap.code for gap in sim.audit().conclusion.gaps] == ["unanswered-call"]
    sim.abandon()


def test_a_checkpoint_has_the_last_name_that_the_run_gave_it(tmp_path):
    sim = Simulator(tmp_path, 2)
    for step in (1, 2):
        sim.save([sim.op(0)], "tmp/model.pt")
        sim.audit()
        sim.event(1, Rename("tmp", f"step-{step}"))
    sim.save([sim.op(0)], "tmp2/model.pt")
    sim.event(0, Rename("tmp", "elsewhere"))
    buffer = sim.save([sim.op(0)], None)
    sim.event(0, Written(buffer.file.digest, "a.part"))
    sim.event(0, Rename("a.part", "a.ckpt"))
    sim.close()
    paths = [saved.path for saved in sim.history().checkpoints()]
    assert paths == ["step-1/model.pt", "step-2/model.pt", "tmp2/model.pt", "a.ckpt"]


def test_a_trace_longer_than_memory_decodes_no_segment_only_for_its_calls(tmp_path, monkeypatch):
    sim, weights, decoded = Simulator(tmp_path, 2), None, Counter()
    for _ in range(30):
        weights = sim.train(1, weights)
        for rank in sim.ranks:
            sim.seal(rank)
    sim.save([weights[0]])
    sim.close()
    decode = Chain.segment
    monkeypatch.setattr(witness, "BUDGET", 4000)
    monkeypatch.setattr(Chain, "segment", lambda *at: decoded.update([at]) or decode(*at))
    assert sim.verify().findings == []
    assert max(decoded.values()) == 2
