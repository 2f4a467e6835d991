"""Ray Train jobs, given as JSON, on an embedded Ray or an address. Results go to outcome.json."""

import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from opledger.cluster.connection import connect

WIDTH, BATCH = 16, 4


def train(config):
    import ray.train.torch
    import torch

    torch.manual_seed(rank := ray.train.get_context().get_world_rank())
    network, first = torch.nn.Linear(WIDTH, WIDTH, bias=False), 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            weights, first = torch.load(f"{folder}/model.pt")
        network.load_state_dict(weights)
    model = ray.train.torch.prepare_model(network, move_to_device=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    Path(config["folder"], f"rank-{rank}.txt").write_text(" ".join(os.environ))
    batches = (torch.randn(BATCH, WIDTH) for _ in range(config["steps"]))
    if config["data"]:
        rows = ray.train.get_dataset_shard("train").iter_torch_batches(batch_size=BATCH * 2)
        batches = (batch["data"].float()[:BATCH] for batch in rows)

    for step in range(first, config["steps"]):
        model(next(batches)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        fault = config["fault"] if (step, rank, first) == (1, config["workers"] - 1, 0) else None
        if fault:
            ray.train.get_all_reported_checkpoints()
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "raise":
            raise ZeroDivisionError("the user's own")
        if fault == "wait":
            Path(config["folder"], "waiting").touch()
            while not Path(config["folder"], "go").exists():
                time.sleep(0.05)
        folder = tempfile.mkdtemp(dir=config["folder"])
        checkpoint = None
        if rank == 0:
            torch.save((network.state_dict(), step + 1), f"{folder}/model.pt")
            checkpoint = ray.train.Checkpoint.from_directory(folder)
        mode = ray.train.CheckpointUploadMode[config["upload"]]
        ray.train.report(
            {},
            checkpoint,
            f"step-{step + 1}",
            checkpoint_upload_mode=mode,
            validation=config["data"],
        )


def fit(name="job", attach=(), restarts=0, gpus=0, **config):
    import numpy as np
    import ray.data
    import ray.train.torch

    import opledger

    defaults = {"workers": 2, "steps": 3, "fault": None, "upload": "SYNC", "folder": os.getcwd()}
    config = defaults | {"data": False} | config
    extras = config["data"] and {
        "datasets": {"train": ray.data.from_numpy(np.ones((64, WIDTH), np.float32))},
        "validation_config": ray.train.ValidationConfig(lambda checkpoint: {"score": 1}),
    }
    trainer = ray.train.torch.TorchTrainer(
        train,
        train_loop_config=config,
        **extras or {},
        torch_config=ray.train.torch.TorchConfig("gloo"),
        scaling_config=ray.train.ScalingConfig(
            num_workers=config["workers"],
            use_gpu=bool(gpus),
            placement_strategy="SPREAD",
            resources_per_worker={"CPU": 1, "GPU": gpus},
        ),
        run_config=ray.train.RunConfig(
            name=name,
            storage_path=os.path.abspath("stored"),
            failure_config=ray.train.FailureConfig(max_failures=restarts),
        ),
    )
    outcome, audit = {}, None
    try:
        audit = None if attach is None else opledger.attach(trainer, **dict(attach))
        outcome["checkpoint"] = trainer.fit().checkpoint.path
    except (Exception, SystemExit) as error:
        outcome |= {"error": type(error).__name__, "message": str(error)}
        outcome["has_result"] = getattr(error, "result", None) is not None
    if audit:
        outcome |= {"ok": audit.ok, "runs": audit.runs, "root": audit.root}
        outcome["findings"] = sorted({finding.code for finding in audit.findings})
    return outcome


if __name__ == "__main__":
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 2, "GPU": 2}'
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.2"
    with connect(sys.argv[2] if sys.argv[2:] else None):
        outcomes = [fit(**options) for options in json.loads(sys.argv[1])]
    Path("outcome.json").write_text(json.dumps(outcomes))
