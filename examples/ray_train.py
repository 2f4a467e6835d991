"""A Ray Train job that resumes from its checkpoints. One line records and audits it."""

import os
import tempfile

import ray.train
import ray.train.torch
import torch
from torch import nn

import opledger

EPOCHS, STEPS, BATCH = 3, 10, 64


def train() -> None:
    network = nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 10))
    first = 0
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(os.path.join(folder, "model.pt"))
        network.load_state_dict(saved["weights"])
        first = saved["epoch"] + 1
    model = ray.train.torch.prepare_model(network)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    for epoch in range(first, EPOCHS):
        for _ in range(STEPS):
            points = torch.randn(BATCH, 32, device=ray.train.torch.get_device())
            loss = nn.functional.cross_entropy(model(points), points[:, :10].argmax(dim=1))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = None
            if ray.train.get_context().get_world_rank() == 0:
                state = {"weights": network.state_dict(), "epoch": epoch}
                torch.save(state, os.path.join(folder, "model.pt"))
                checkpoint = ray.train.Checkpoint.from_directory(folder)
            ray.train.report({"loss": loss.item()}, checkpoint)


if __name__ == "__main__":
    trainer = ray.train.torch.TorchTrainer(
        train,
        scaling_config=ray.train.ScalingConfig(num_workers=2, use_gpu=torch.cuda.is_available()),
        run_config=ray.train.RunConfig(
            storage_path=os.path.abspath("checkpoints"),
            failure_config=ray.train.FailureConfig(max_failures=3),
        ),
    )
    opledger.attach(trainer, "ledger")
    trainer.fit()
