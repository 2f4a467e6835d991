import queue
import random
import signal

import pytest

from opledger.cli.torchrun import read_shape
from opledger.cluster.fence import Fence
from opledger.cluster.placement import Node, Shape, ShortageError, plan
from opledger.cluster.workers import Pipe
from tests.commands import opledger, script

GIB = 1 << 30
NODES = [
    Node("head", "10.0.0.1", 0, 0, 0, 8 * GIB, True),
    Node("busy", "10.0.0.2", 8, 2, 16, 8 * GIB, False),
    Node("big", "10.0.0.3", 8, 8, 16, 8 * GIB, False),
    Node("small", "10.0.0.4", 4, 4, 16, GIB, False),
]


def placed(n=None, per_node=None, nnodes=None, standalone=False, cpu=False, first=None):
    shape = read_shape(n, per_node, nnodes, standalone, cpu)
    return [(node.id, count) for node, count in plan(shape, NODES, first).counts]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"n": 6}, [("big", 6)]),
        ({"n": 13}, [("big", 8), ("small", 4), ("busy", 1)]),
        ({"n": 6, "first": "10.0.0.4"}, [("small", 4), ("big", 2)]),
        ({"per_node": "3"}, [("big", 3)]),
        ({"standalone": True, "per_node": "gpu"}, [("big", 8)]),
        ({"nnodes": "2", "per_node": "4"}, [("big", 4), ("small", 4)]),
        ({"nnodes": "3", "n": 6}, [("big", 2), ("small", 2), ("busy", 2)]),
        ({"n": 8, "per_node": "4"}, [("big", 4), ("small", 4)]),
        ({"nnodes": "1:9", "per_node": "3"}, [("big", 3), ("small", 3)]),
        ({"cpu": True}, [("busy", 1)]),
        ({"cpu": True, "n": 9}, [("busy", 4), ("big", 3), ("small", 2)]),
    ],
)
def test_ranks_go_where_the_options_say(options, expected):
    assert placed(**options) == expected


def test_gpus_that_others_hold_are_neither_used_nor_left_out_silently():
    with pytest.raises(ShortageError, match="needs 20 GPUs, and the cluster has 20, 6 of them in"):
        placed()


def test_any_number_that_fits_is_placed_whole():
    rng = random.Random(0)
    for _ in range(200):
        free = [rng.randrange(9) for _ in range(rng.randint(1, 6))]
        nodes = [Node(str(at), str(at), 8, n, 1, GIB, not at) for at, n in enumerate(free)]
        wanted = rng.randint(1, sum(free) + 2)
        if wanted > sum(free):
            with pytest.raises(ShortageError):
                plan(Shape(wanted), nodes)
        else:
            counts = plan(Shape(wanted), nodes).counts
            assert sum(count for _, count in counts) == wanted
            assert all(0 < count <= node.free for node, count in counts)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ("--nnodes=2", "--address HEAD:PORT"),
        ("--nnodes 2 --node_rank 1", "Run it once"),
        ("--rdzv-backend c10d --rdzv_endpoint node1:29400", "Run it once"),
        ("--standalone --nnodes 2", "one machine"),
        ("--nnodes 3:2", "MIN:MAX"),
        ("--nproc_per_node cpu", "--cpu and a number"),
        ("-n 5 --nnodes 2", "-n counts the ranks of all machines"),
        ("-n 5 --nproc-per-node 2", "-n counts the ranks of all machines"),
        ("--env NOT_SET_ANYWHERE", "NAME=VALUE"),
        ("--env OPLEDGER_IDENTITY=key.pem", "no use for the key"),
    ],
)
def test_options_that_cannot_work_say_what_does(folder, options, advice):
    result = opledger("run", *options.split(), script(folder, ""))
    assert result.status == 2
    assert advice in " ".join(result.err.split())


@pytest.mark.parametrize("ledger", ["ledger", "/tmp/ray/session/runtime_resources/files/ledger"])
def test_a_ray_job_refuses_a_ledger_and_a_key_that_would_vanish(folder, monkeypatch, ledger):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    result = opledger("run", "--ledger", ledger, script(folder, ""))
    assert result.status == 2
    assert all(option in result.err for option in ("--ledger", "--identity"))
    assert not (folder / "ledger").exists()


def test_ranks_that_are_cut_off_pause_and_one_late_call_does_not_resume_them():
    sent = queue.SimpleQueue()
    fence = Fence(sent.put, 0.5)
    assert sent.get() == signal.SIGSTOP
    fence.hear()
    assert sent.empty()
    fence.hear()
    assert sent.get_nowait() == signal.SIGCONT
    fence.close()


def test_relayed_output_comes_in_whole_lines_and_a_progress_bar_is_not_held_back():
    pipe = Pipe()
    with open(pipe.theirs, "wb", buffering=0, closefd=False) as rank:
        rank.write(b"one\ntw")
        assert pipe.take(False) == b"one\n"
        rank.write(b"o\n 10%")
        assert [pipe.take(False), pipe.take(False), pipe.take(False)] == [b"two\n", b" 10%", b""]
        rank.write(b"end")
        assert pipe.take(True) == b"end"
    pipe.close()
