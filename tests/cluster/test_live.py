"""Audits of real runs that hang, break a policy or leave their declaration."""

import os
import signal
import time
from pathlib import Path

from tests.commands import opledger, script, spawn, sql

HANG = """
    import os, time, torch, torch.distributed as dist

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    pair, _ = dist.new_subgroups_by_enumeration([[0], [1, 2]])
    x = torch.ones(4)
    print("ready", flush=True)
    while rank == 2 and not os.path.exists("go"):
        time.sleep(0.02)
    dist.all_reduce(x, group=pair)
    dist.all_reduce(x, async_op=True).wait()
    print("through", flush=True)
    while not os.path.exists("again"):
        time.sleep(0.02)
    dist.broadcast(x, src=int(rank == 1))
    time.sleep(300)
"""


def audit(*options):
    report = opledger("audit", "--json", *options).json
    assert report["ok"] == (not report["findings"])
    return [(each["code"], each["devices"]) for each in report["findings"] + report["waits"]]


def until(expected, *options):
    while (found := audit(*options)) == []:
        time.sleep(0.3)
    assert found == expected


def test_the_culprit_is_named_while_the_job_hangs_and_a_slow_rank_is_no_finding(live, folder):
    run = live("-n", 3, script(folder, HANG))
    run.wait_for("ready", 3)
    until([("waiting", [2])], "--stall-after", "1h")
    run.wait_for(f"`opledger audit {folder}/ledger` names the rank at fault")
    assert audit("--stall-after", "1s") == [("stalled", [2])]
    assert "Nothing has run for a long time on rank 2" in opledger("status").out
    Path("go").touch()
    run.wait_for("through", 3)
    assert audit() == []
    Path("again").touch()
    until([("call-mismatch", [1])])
    os.kill(run.process.pid, signal.SIGINT)
    assert run.finish() == 3
    findings = opledger("verify", "--json").json["findings"]
    assert [finding["code"] for finding in findings] == ["call-mismatch", "incomplete"]
    assert (
        "rooted at 1 on rank 1; broadcast of 4 float32 rooted at 0 on ranks 0,2"
        in findings[0]["message"]
    )


FOREVER = """
    import signal, sys, time, torch

    x = torch.ones(8, 8)
    signal.signal(signal.SIGTERM, lambda *_: (torch.save(x, "last.pt"), sys.exit(0)))
    while True:
        x = (x @ x).tanh()
        time.sleep(0.01)
"""


def test_a_policy_stops_a_run_that_passes_its_limit_and_lets_it_save(folder):
    Path("policy.toml").write_text("max_run_flops = 50_000\nstop_on_violation = true")
    options = ["--policy", "policy.toml", "--audit-every", "0.3s", "--json"]
    result = spawn("run", *options, script(folder, FOREVER), cwd=folder)
    assert (result.status, [f["code"] for f in result.json["findings"]]) == (
        1,
        ["policy-run-flops"],
    )
    assert result.json["checkpoints"][0]["flops"] > 50_000
    assert sql("ledger", "select count(*) > 2 as several from audits") == [{"several": True}]
    assert [f["code"] for f in opledger("verify", "--json").json["findings"]] == [
        "policy-run-flops"
    ]


TRAIN = """
    import sys, torch, torch.distributed as dist
    from torch import nn

    dist.init_process_group("gloo")
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(int(sys.argv[1])):
        batch = 16 if (step, dist.get_rank()) == (6, 1) else 4
        model(torch.randn(batch, 8)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def test_a_run_is_held_to_the_declaration_made_from_its_rehearsal(folder):
    name = script(folder, TRAIN)
    assert spawn("run", "-n", 2, "--ledger", "rehearsal", name, 4, cwd=folder).status == 0
    assert opledger("declare", "rehearsal", "-o", "step.graph").status == 0
    result = spawn("run", "-n", 2, "--declare", "step.graph", "--json", name, 9, cwd=folder)
    (finding,) = result.json["findings"]
    assert (result.status, finding["code"], finding["devices"]) == (1, "undeclared-op", [1])
    assert all(words in finding["message"] for words in ("step 7", "float32[4,8]", "float32[16,8]"))
    Path("step.graph").unlink()  # It is in the ledger.
    assert opledger("verify", "--json").json["findings"] == [finding]
