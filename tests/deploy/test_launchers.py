"""The Slurm script on a real Slurm, and what can be checked of the other ways to launch."""

import json
import os
import shlex
import subprocess
import sys
from importlib.util import find_spec

import pytest
import typer
import yaml

from opledger.cli import app
from tests.commands import opledger, script
from tests.deploy.programs import DEPLOY, need


def test_the_ray_jobs_entrypoint_is_a_command_that_uses_each_gpu_of_its_cluster():
    spec = yaml.safe_load((DEPLOY / "kubernetes/rayjob.yaml").read_text())["spec"]
    program, name, *args = shlex.split(spec["entrypoint"])
    command = typer.main.get_command(app).commands[name]
    given = command.make_context(program, args).params
    options = {flag: given[each.name] for each in command.params for flag in each.opts}
    (group,) = spec["rayClusterSpec"]["workerGroupSpecs"]
    assert (options["--nnodes"], options["--nproc-per-node"]) == (str(group["replicas"]), "gpu")
    assert given["module"]
    assert find_spec(given["script"])


CHECK_LAUNCHER = """
import sys, yaml
from ray.autoscaler._private.util import prepare_config, validate_config
validate_config(prepare_config(yaml.safe_load(sys.stdin)))
"""


@pytest.mark.slow
def test_ray_accepts_the_cluster_launchers_file_and_would_refuse_a_slip():
    def status(text):
        return subprocess.run(
            [sys.executable, "-c", CHECK_LAUNCHER], input=text.encode()
        ).returncode

    text = (DEPLOY / "ray-cluster.yaml").read_text()
    assert status(text) == 0
    assert status(text.replace("head_run_options", "head_options")) == 1


TRAIN = """
    import os, signal, socket, time
    import torch, torch.distributed as dist

    warned = []
    signal.signal(signal.SIGTERM, lambda *_: warned.append(True))
    dist.init_process_group("gloo")
    weights = torch.ones(8, 8) @ torch.ones(8, 8)
    dist.all_reduce(weights)
    with open(f"rank-{dist.get_rank()}.txt", "w") as file:
        print(socket.gethostname(), *sorted(os.environ), file=file)
    while not warned:
        time.sleep(0.1)
    if dist.get_rank() == 0:
        torch.save(weights, "last.pt")
    dist.destroy_process_group()
"""

SESSION = """
    set -e
    sbatch --wait --nodes=2 --gpus-per-node=1 --output=result.json --error=errors.txt "$@" &
    until [ -s rank-0.txt -a -s rank-1.txt ]; do kill -0 $!; sleep 0.5; done
    scancel --batch --signal=TERM 1
    wait $!
"""


@pytest.mark.slow
def test_slurm_runs_on_two_nodes_and_its_warning_ends_in_a_closed_run(folder):
    need("slurmctld", "slurmd", "sbatch", "ip", "unshare")
    if os.geteuid():
        pytest.skip("Slurm's daemons and the namespaces need root")
    key = opledger("key", "new", "identity.pem", "--json").json["key"]
    isolated = shlex.split("unshare --net --mount --uts --pid --fork --kill-child --mount-proc")
    session = [DEPLOY.parent / "tests/deploy/slurm.sh", "sh", script(folder, SESSION, "session.sh")]
    job = [DEPLOY / "slurm.sbatch", "--json", script(folder, TRAIN)]
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    env = os.environ | {"PATH": path, "OPLEDGER_IDENTITY": "identity.pem", "RAY_TMPDIR": "/run"}
    done = subprocess.run([*isolated, *session, *job], env=env, timeout=280)
    assert done.returncode == 0, (folder / "errors.txt").read_text()

    result = json.loads((folder / "result.json").read_text())
    assert (result["ok"], result["key"], result["exits"]) == (True, key, [0, 0])
    seen = [(folder / f"rank-{rank}.txt").read_text().split() for rank in range(2)]
    assert {host for host, *_ in seen} == {"one", "two"}
    assert not {"OPLEDGER_IDENTITY", "RAY_AUTH_TOKEN"} & {*seen[0], *seen[1]}
    assert opledger("verify", "--trust", key).status == 0
    (saved,) = opledger("lineage", "--trust", key, "--json").json
    assert saved["flops_by_category"]["tensor_math"] == 2 * (2 * 8**3)
    assert not list(folder.glob(".opledger-job-*"))
