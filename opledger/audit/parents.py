"""Checkpoints that a run may build on, from other ledgers and from certificates."""

import os
from collections.abc import Iterable, Iterator, Set

from opledger.audit.certificate import read_certificate, vouched
from opledger.audit.history import History
from opledger.errors import UsageError
from opledger.storage.identity import spell_key
from opledger.storage.medium import is_url
from opledger.storage.store import Store
from opledger.summaries import Checkpoint

_TRUST = "Get the public key from its owner, and pass it with --trust."


def read_parents(
    sources: Iterable[str | os.PathLike[str]], trusted: Set[bytes]
) -> list[Checkpoint]:
    """Their signatures are checked. Deriving their figures again is for `verify` on that ledger."""
    parents: list[Checkpoint] = []
    for source in map(str, sources):
        is_object = is_url(source) and source.partition("?")[0].endswith(".json")
        if not (is_object or os.path.isfile(source)):
            parents += _of_ledger(source, trusted)
        elif certificate := read_certificate(source, trusted):
            parents.append(certificate[0].checkpoint(certificate[1]))
        else:
            raise UsageError(f"No trusted key signed the certificate {source}. {_TRUST}")
    return parents


def _of_ledger(source: str, trusted: Set[bytes]) -> Iterator[Checkpoint]:
    store = Store.existing(source)
    history = History(store).read(store.runs())
    for finding in history.damage.values():
        raise UsageError(f"The ledger {source} is damaged: {finding.message}")
    for name, run in history.runs.items():
        if run.opening.operator not in trusted:
            raise UsageError(f"No trusted key signed run {name} in {source}. {_TRUST}")
        signer = spell_key(run.opening.operator)
        codes = [finding.code for finding in history.findings(name)]
        yield from (vouched(saved, signer, codes) for saved in history.checkpoints(name))
