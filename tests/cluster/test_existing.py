"""A cluster that is already running, with two made-up GPUs. It is started the product's own way."""

import json
import os
import subprocess
import sys

import pytest

from tests.commands import opledger, script, spawn
from tests.simulator import small_run

HEAD = """
    import os, sys
    from opledger.cluster.connection import connect

    with connect(None):
        import ray
        address = ray.get_runtime_context().gcs_address
        os.write(1, f"{address} {os.environ['RAY_AUTH_TOKEN_PATH']}\\n".encode())
        sys.stdin.read()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its address, and the environment that lets a client join."""
    folder = tmp_path_factory.mktemp("head")
    gpus = {"RAY_OVERRIDE_RESOURCES": '{"GPU": 2}', "CUDA_VISIBLE_DEVICES": "95,93"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, script(folder, HEAD)]
    with subprocess.Popen(command, cwd=folder, env=os.environ | gpus, **pipes) as head:
        address, token = head.stdout.readline().split()
        joining = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": token}
        yield address, joining | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def on(cluster, folder, command, *args):
    return spawn(command, "--address", cluster[0], *args, cwd=folder, env=cluster[1])


RANKS = r"""
    import os
    os.write(1, "{LOCAL_RANK} of {CUDA_VISIBLE_DEVICES}\n".format_map(os.environ).encode())
"""


def test_a_gpu_that_cannot_prove_is_an_error_and_never_a_quiet_run_on_the_cpu(cluster, folder):
    for command in (["run", script(folder, RANKS)], ["attest"]):
        result = on(cluster, folder, *command)
        assert (result.status, result.out) == (2, "")
        assert "cannot be used" in result.err
    assert not (folder / "ledger/runs").exists()


def test_there_is_one_rank_for_each_gpu_and_leaving_out_the_proof_is_a_gap(cluster, folder):
    result = on(cluster, folder, "run", "--unproven", script(folder, RANKS))
    assert result.status == 0, result.err
    assert {"0 of 93,95", "1 of 93,95"} <= set(result.out.splitlines())
    assert "unproven-gpu" in {gap["code"] for gap in opledger("verify", "--json").json["gaps"]}


def test_attest_challenges_workers_on_the_cluster(cluster, folder):
    result = on(cluster, folder, "attest", "-n", 2, "--json")
    assert (result.status, len(result.json["devices"])) == (0, 2), result.err
    assert opledger("verify").status == 0


ON_RAY = """
    import os, random, sys
    from opledger.cluster.connection import connect

    with connect(sys.argv[1]):
        import ray
        from opledger.audit import verify
        from opledger.cluster import relay
        from opledger.cluster.services import cluster_pool
        from opledger.storage.identity import trusted_keys
        from opledger.storage.store import Store
        from opledger.summaries.measure import ByStream

        @ray.remote(num_cpus=0)
        class Member:
            def __init__(self, rank):
                self.rank = rank
            def call(self, errand, term):
                return errand(self)
            def streams(self, given):
                return self.rank, sorted(given)

        members = [Member.remote(rank) for rank in range(5)]
        machines = ["a" * 56] * 3 + [ray.get_runtime_context().get_node_id()] * 2
        devices = relay.relayed(members, machines, 0, fanout=2)
        streams = devices.each("streams", ByStream.fromkeys(["0@0-4/2", "0@3>4#0"]))
        peers = len(devices.send.args[0])

        verify.__globals__["WORTH_A_PROCESS"] = 1
        report = verify(Store("ledger"), trusted_keys(), pool=cluster_pool())
        spread = relay.spread(abs, range(-300, 0)) == list(range(300, 0, -1))
    import json
    print(json.dumps([streams, peers, report.ok, report.runs[0].audits, spread]))
"""


def test_answers_merge_up_a_tree_of_tasks_and_verify_runs_on_actors(cluster, folder):
    small_run("ledger")
    command = [sys.executable, script(folder, ON_RAY), cluster[0]]
    streams, *rest = json.loads(subprocess.check_output(command, env=os.environ | cluster[1]))
    even, pair = "0@0-4/2", "0@3>4#0"
    assert streams == [[0, [even]], [1, []], [2, [even]], [3, [pair]], [4, [even, pair]]]
    assert rest == [2, True, 3, True]
    assert on(cluster, folder, "verify").status == 0
