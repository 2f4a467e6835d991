"""Recording PyTorch. Much of what this package uses is private to torch, and checked at start."""

import torch

from opledger.errors import UsageError
from opledger.recorder.files import Files, WatchedOpen
from opledger.recorder.journal import Journal
from opledger.recorder.kernels import Kernels
from opledger.recorder.memory import Memory
from opledger.recorder.patches import Patches
from opledger.storage.hashing import Tee
from opledger.storage.settings import Settings

OLDEST = "2.13"
"""In 2.11, a compiled region does not keep the graph from which its ops are counted."""


def hook(
    journal: Journal,
    memory: Memory,
    files: Files,
    kernels: Kernels,
    patches: Patches,
    settings: Settings | None,
) -> None:
    if torch.__version__ < f"{OLDEST}.0.dev0":
        raise UsageError(f"opledger records torch {OLDEST} and later, not {torch.__version__}.")

    from opledger.recorder.pytorch import compiled, cuda, exports, folders, host, safetensors, state
    from opledger.recorder.pytorch.mode import Mode, RecordingMode, keep_from_dynamo, op_in
    from opledger.recorder.pytorch.serialization import Serialization
    from opledger.recorder.pytorch.spot.sampler import Sampler

    sampler = Sampler(journal, memory, settings) if settings and settings.spot_check else None
    if sampler:
        patches.callback(sampler.close)
    mode = RecordingMode.onto(journal, memory, sampler)
    serialization = Serialization(journal, memory, files)
    serialization.hook(patches)
    host.hook(mode, serialization, patches)
    safetensors.hook(mode, files, patches)
    folders.hook(mode, files, serialization, patches)
    exports.hook(mode, files, patches)
    compiled.hook(mode, kernels, patches)
    cuda.hook(mode, patches)
    mode.hook(patches)
    if settings:
        state.hook(mode, files, settings, patches)
    kernels.running[Mode.__torch_dispatch__.__code__] = op_in
    # All that `Patches.wrap` makes share their code, so `tolist` stands for every such hook.
    for hooks in (torch.Tensor.tolist, Serialization, Files, WatchedOpen, Tee):
        keep_from_dynamo(hooks)
