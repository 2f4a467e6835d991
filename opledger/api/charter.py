"""Reading the options of a run, for `record()` and for the command line."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from opledger.audit import Charter
from opledger.audit.parents import read_parents
from opledger.errors import UnsizedError, UsageError
from opledger.storage.identity import trusted_keys
from opledger.storage.policy import duration, read_policy, share
from opledger.storage.settings import SNAPSHOT_EVERY, SPOT_CHECK, Settings

if TYPE_CHECKING:
    from opledger.graph.declaration import Declaration

StrPath: TypeAlias = str | os.PathLike[str]

_FOR_PYTORCH = (
    "For a PyTorch script, make a declaration with `opledger.declare_training_step`, or from a few "
    "recorded steps with `opledger declare`."
)


def read_charter(
    policy: StrPath | None,
    declaration: "StrPath | Declaration | None",
    parents: Iterable[StrPath],
    trust: Iterable[str],
    audit_every: str | None,
    settings: Settings,
) -> Charter:
    sources = [parents] if isinstance(parents, str | os.PathLike) else parents
    return Charter(
        policy=None if policy is None else read_policy(policy),
        declaration=None if declaration is None else _declaration(declaration),
        parents=read_parents(sources, trusted_keys([trust] if isinstance(trust, str) else trust)),
        audit_every=None if audit_every is None else duration(audit_every, "--audit-every"),
        settings=settings,
    )


def read_settings(
    spot_check: float | str | None,
    snapshot_every: str | None,
    samples: StrPath | None,
    ledger: StrPath,
) -> Settings:
    folder = None if samples is None else Path(samples).resolve()
    if folder and "://" not in str(ledger) and folder.is_relative_to(Path(ledger).resolve()):
        raise UsageError(
            f"The samples hold your data, and {samples} is inside the ledger, which never does. "
            "Choose another folder."
        )
    every = (
        SNAPSHOT_EVERY if snapshot_every is None else duration(snapshot_every, "--snapshot-every")
    )
    rate = SPOT_CHECK if spot_check is None else share(spot_check, "--spot-check")
    return Settings(rate, every, str(folder) if folder else None)


def _declaration(path: "StrPath | Declaration") -> "Declaration":
    from opledger.graph.declaration import Declaration
    from opledger.graph.files import load
    from opledger.graph.operators.calls import bind

    if isinstance(path, Declaration):
        return path
    name = Path(path).name
    if name.lower().endswith(".pt2"):
        raise UsageError(
            f"No run can be held to {name}: PyTorch runs other ops than it exports.\n{_FOR_PYTORCH}"
        )
    try:
        found = load(path)
    except UnsizedError as error:
        raise UsageError(
            f"{error}\nThat is an option of `opledger graph {os.fspath(path)} -o sized.graph`. "
            "Declare the file which that writes."
        ) from error
    if isinstance(found, Declaration):
        return found
    try:
        for node in found.nodes:
            bind(node, found.specs)
    except UsageError as error:
        raise UsageError(
            f"{name} is a plain graph, which declares a run of opledger's executor, and "
            f"that cannot run it: {error}\n{_FOR_PYTORCH}"
        ) from error
    return Declaration.of(found)
