"""Noticing the processes that a script starts and that may compute, since none is recorded."""

import os
import re
import shutil
import subprocess
import sys
import traceback
from collections.abc import Callable
from itertools import pairwise
from types import ModuleType
from typing import Any

from opledger.recorder.journal import Journal
from opledger.recorder.patches import Patches

_RUNS_SCRIPTS = re.compile(r"python[\d.]*|torchrun|accelerate|deepspeed|.*\.(py|sh)")
_WORDS = re.compile(r"""[^\s;&|()'"`]+""")
_RUNS_NOTHING = re.compile(
    r"""(?:^|(?<=[;&|(`\n]))\s*(?:/usr/bin/|/bin/)?"""
    r"""(?:cat|chmod|cp|file|git|grep|ldd|ls|pgrep|readlink|which) [^;&|()`\n]*"""
    r"""|python[\d.]*['"]? (?:-m ?pip|-V|--version)(?![^\s;&|)'"`])"""
)
"""The parts of a command line that only look at a script, copy it, or list what is installed."""
_COMPILERS = ("torch._inductor.", "opledger.graph.")
"""Their Python processes compile and parse."""


def hook(journal: Journal, patches: Patches) -> None:
    def fork(original: Callable[[], int]) -> int:
        if not sys._getframe(2).f_globals["__name__"].startswith("multiprocessing."):
            journal.note("child-process")
        return original()

    def start(original: Callable[[Any], None], process: Any) -> None:
        # What a DataLoader's worker hands over is reported as data from the host.
        if getattr(process._target, "__module__", "") != "torch.utils.data._utils.worker":
            journal.note("child-process")
        original(process)

    def hook_processes(module: ModuleType) -> None:
        patches.wrap(module.BaseProcess, "start", start)

    def note(command: Any) -> None:
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        if _runs_a_script(command) and not any(name.startswith(_COMPILERS) for name in callers):
            journal.note("child-process")

    def popen(original: Callable[..., None], child: Any, *args: Any, **kwargs: Any) -> None:
        original(child, *args, **kwargs)
        note(child.args)

    def system(original: Callable[[Any], int], command: Any) -> int:
        note(command)
        return original(command)

    def spawn(original: Callable[..., int], path: Any, argv: Any, /, *args: Any, **kw: Any) -> int:
        child = original(path, argv, *args, **kw)
        note([path, *argv[1:]])
        return child

    patches.wrap(os, "fork", fork)
    patches.wrap(os, "posix_spawn", spawn)
    patches.wrap(os, "posix_spawnp", spawn)
    patches.wrap(os, "system", system)
    patches.wrap(subprocess.Popen, "__init__", popen)
    patches.on_import("multiprocessing.process", hook_processes)


def _runs_a_script(command: Any) -> bool:
    """Whether it names an interpreter, a launcher or an executable script, or has a shell run one.

    Tools such as `git` and `nvidia-smi` are in most training scripts, and hide no compute.
    """
    parts = [command] if isinstance(command, str | bytes | os.PathLike) else command
    given = list(map(os.fsdecode, parts))
    line = _RUNS_NOTHING.sub("", " ".join(given))
    words = _WORDS.findall(line)
    by_shell = (word for before, word in pairwise(words) if before.endswith("sh"))
    return any(word.endswith(".sh") for word in by_shell) or any(
        _RUNS_SCRIPTS.fullmatch(os.path.basename(word)) and shutil.which(word)
        for word in (*(part for part in given if part in line), *words)
    )
