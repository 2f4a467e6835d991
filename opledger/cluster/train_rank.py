"""What runs in a Ray Train worker.

These are called on the actor's main thread, which starts the training thread afterwards. So that
thread is recorded from its first op, as are those that upload checkpoints.
"""

import contextlib
import inspect
import os
from collections.abc import Callable
from typing import Any

from ray.train.v2._internal.execution.context import TrainContext, get_train_context

from opledger.errors import UsageError
from opledger.recorder import Recording
from opledger.recorder.patches import Patches
from opledger.storage.identity import VARIABLE
from opledger.storage.ring import Ring, create_ring
from opledger.storage.samples import prepare_samples

_rings: list[Ring] = []
"""One at most: Ray Train starts new processes for each attempt."""
_hooks = Patches()


def make_ring() -> str:
    """Returns the path by which a notary on this machine opens it."""
    descriptor = create_ring()
    _rings.append(Ring(descriptor))
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def prepare(samples: str | None) -> str | None:
    """Returns why samples cannot be kept here. Ray Train would answer an error with a restart."""
    try:
        prepare_samples(samples)
    except UsageError as error:
        return str(error)
    return None


def start() -> None:
    os.environ.pop(VARIABLE, None)
    context = get_train_context()
    recording = Recording(_rings[0], context.get_world_rank(), context.get_world_size())
    _hooks.enter_context(contextlib.closing(recording))
    if context.has_validation_fn and context.get_world_rank() == 0:
        recording.journal.note("unrecorded", "Ray Train's validation function")

    def upload(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        report = original(*args, **kwargs)
        if stored := report.checkpoint:
            given = inspect.signature(original).bind(*args, **kwargs).arguments["checkpoint"]
            kind = stored.filesystem.type_name
            name = stored.path if kind == "local" else f"{kind}://{stored.path}"
            recording.files.uploaded(given.path, name)
        return report

    _hooks.wrap(TrainContext, "_upload_checkpoint", upload)


def head() -> int:
    return _rings[0].head


def abandon() -> None:
    _rings[0].abandon()


def finish() -> None:
    _hooks.close()
