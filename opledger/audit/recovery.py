"""Auditing what dead runs have left, from the ledger alone."""

import time
from collections.abc import Sequence

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from opledger.audit import orphans
from opledger.audit.control import is_live
from opledger.audit.coordinator import Coordinator
from opledger.audit.history import History
from opledger.audit.logs import Expected
from opledger.audit.opening import mandate
from opledger.audit.verdict import Verdict
from opledger.errors import DamageError, UsageError
from opledger.storage.records import public_key
from opledger.storage.store import Store


def recover(store: Store, identity: Ed25519PrivateKey, names: Sequence[str]) -> list[Verdict]:
    """One more verdict for each of these runs that is the operator's and has stopped unaudited.

    It closes no run, since a run that is only idle, on another machine, looks the same.
    """
    history, began = History(store).read(names), time.time_ns() // 1000
    left = {
        name: lengths
        for name, run in history.runs.items()
        if run.opening.operator == public_key(identity) and not run.closed and not is_live(name)
        if (lengths := orphans.lengths(store, run)) != Expected.of(run).audited
    }
    time.sleep(orphans.QUIET * bool(left))
    verdicts = []
    for name, lengths in left.items():
        run, coordinator = history.runs[name], Coordinator()
        if orphans.lengths(store, run) != lengths:
            continue
        try:
            stored = coordinator.start(
                store, name, None, mandate=mandate(identity, name, coordinator.enrol())
            )
            if not (stored and stored[-1].closing):
                verdicts.append(
                    coordinator.audit(max(began, orphans.orphans_of(store, run).latest))
                )
        except FileExistsError:
            continue  # It lives, and has audited itself.
        except DamageError as error:
            raise UsageError(f"Run {name} is damaged: {error}. Run `opledger verify`.") from error
    return verdicts
