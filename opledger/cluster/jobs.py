"""Running inside `ray job submit`, whose folder and whose machine's home may vanish with it."""

import os
from pathlib import Path

from opledger.errors import UsageError
from opledger.storage.identity import VARIABLE, identity_is_explicit


def in_ray_job() -> bool:
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def check_job(ledger: str | os.PathLike[str]) -> None:
    """In a Ray job, refuse a ledger or a key that would not outlast it."""
    if not in_ray_job():
        return
    path, missing = Path(ledger), []
    is_url = "://" in os.fspath(ledger)
    if not is_url and (not path.is_absolute() or "runtime_resources" in path.resolve().parts):
        missing.append("--ledger with an s3:// prefix, or an absolute path outside that folder")
    if not identity_is_explicit():
        missing.append(f"the key's file, with --identity or {VARIABLE}")
    if missing:
        raise UsageError(
            "This is a Ray job, whose folder vanishes when it ends, and a ledger or a key made "
            f"there would be lost. Give {', and '.join(missing)}."
        )
