"""Declaring a PyTorch run before any compute is spent."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from opledger.graph.declaration import Declaration


def declare_training_step(
    model: "torch.nn.Module",
    loss: Callable[..., "torch.Tensor"],
    optimizer: Callable[[list["torch.Tensor"]], "torch.optim.Optimizer"],
    *batch: Any,
    outside: int | None = None,
    per_step: int | None = None,
    device: str = "cpu",
) -> "Declaration":
    """Declare a run that repeats `loss(model, *batch).backward()`, an update and `zero_grad()`.

    `optimizer` makes one for a list of parameters. Nothing is computed, and the model is left as it
    was. Tensors on the meta device stand for ones on `device`. `outside` and `per_step` are the
    budgets of `opledger declare`.
    """
    from opledger.recorder.pytorch.rehearsal import rehearse
    from opledger.summaries.declared.rehearsal import LEAST_STEPS, declare

    log = rehearse(model, loss, optimizer, batch, LEAST_STEPS, device)
    return declare([log], outside=outside, per_step=per_step)
