"""The variables that a rank gets: those of its machine, some of the launcher's, and torchrun's."""

import os
import secrets
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from opledger.errors import UsageError
from opledger.storage.identity import VARIABLE, without_identity

FORWARDED = ("NCCL_", "GLOO_", "TORCH_", "PYTORCH_", "OMP_")


class Rendezvous(NamedTuple):
    """What all ranks of an attempt are told."""

    run: str
    address: str
    port: int
    counts: Sequence[int]
    """Ranks on each machine."""
    restarts: int
    max_restarts: int


def inherited(environment: Mapping[str, str], from_ray: bool) -> dict[str, str]:
    """A rank gets neither Ray's token nor, from a process that Ray started, Ray's settings."""
    prefix = "RAY_" if from_ray else "RAY_AUTH_TOKEN"
    return {k: v for k, v in without_identity(environment).items() if not k.startswith(prefix)}


def forwarded(environment: Mapping[str, str], asked: Iterable[str]) -> dict[str, str]:
    """What ranks on any machine take from the launcher. `asked` holds `NAME` or `NAME=VALUE`."""
    chosen = {name: value for name, value in environment.items() if name.startswith(FORWARDED)}
    for name, equals, value in (each.partition("=") for each in asked):
        if name == VARIABLE:
            raise UsageError(f"--env cannot pass on {VARIABLE}: the script has no use for the key.")
        if not name or not (equals or name in environment):
            raise UsageError(
                f"--env takes NAME=VALUE or the name of a variable that is set: {name}"
            )
        chosen[name] = value if equals else environment[name]
    return chosen


def environments(base: Mapping[str, str], meeting: Rendezvous, group: int) -> list[dict[str, str]]:
    """For the ranks of one machine."""
    count, first = meeting.counts[group], sum(meeting.counts[:group])
    # Only a script that asks for it, with torch's `record` decorator, writes such a file.
    errors = os.path.join(tempfile.gettempdir(), f"opledger-error-{secrets.token_hex(8)}")
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"} | (
        {"OMP_NUM_THREADS": "1"} if count > 1 else {}
    )
    shared = {
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(sum(meeting.counts))),
        "LOCAL_WORLD_SIZE": str(count),
        "GROUP_RANK": str(group),
        "GROUP_WORLD_SIZE": str(len(meeting.counts)),
        "ROLE_NAME": "default",
        "MASTER_ADDR": meeting.address,
        "MASTER_PORT": str(meeting.port),
        "TORCHELASTIC_RUN_ID": meeting.run,
        "TORCHELASTIC_RESTART_COUNT": str(meeting.restarts),
        "TORCHELASTIC_MAX_RESTARTS": str(meeting.max_restarts),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # Rank 0 serves the store.
    }
    return [
        {
            **defaults,
            **base,
            **shared,
            **dict.fromkeys(("RANK", "ROLE_RANK"), str(first + local)),
            "LOCAL_RANK": str(local),
            "TORCHELASTIC_ERROR_FILE": f"{errors}-{first + local}.json",
        }
        for local in range(count)
    ]
