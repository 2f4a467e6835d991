"""Writing a command's result to a file."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from opledger.errors import UsageError
from opledger.storage import layout
from opledger.storage.store import Store


@contextlib.contextmanager
def replacing(output: str, store: Store) -> Iterator[Path]:
    """A path to write, which becomes `output` if the block succeeds. It is checked beforehand."""
    target = Path(os.path.realpath(output))
    own = (os.path.realpath(f"{store.location}/{t}") for t in (layout.OPS, layout.RUNS, layout.TMP))
    if "://" in output or output.endswith("/") or (os.path.exists(target) and not target.is_file()):
        raise UsageError(f"Cannot write {output}. Name a regular file on this machine.")
    if any(map(target.is_relative_to, own)):
        raise UsageError(f"{output} is among the ledger's own files, and would fail verification.")
    temporary = target.with_name(f".opledger-{secrets.token_hex(8)}")
    try:
        temporary.touch()
        try:
            with contextlib.suppress(FileNotFoundError):
                shutil.copymode(target, temporary)  # A file that was private stays so.
            yield temporary
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}.") from error
