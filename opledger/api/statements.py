"""What the operator signs into a ledger besides workloads. Each is kept as a run of its own."""

import os
from collections.abc import Sequence
from functools import partial

from opledger.api.charter import StrPath
from opledger.api.session import Session, notarised
from opledger.attest import Endpoint, Judgement, Terms, attest
from opledger.audit import Charter, History
from opledger.errors import UsageError
from opledger.recorder import Journal
from opledger.storage.hashing import hash_tree
from opledger.storage.policy import whole_number
from opledger.storage.records import Purpose
from opledger.storage.ring import RingWriter
from opledger.storage.rows import SAVE, Save, text
from opledger.storage.store import Store


def attest_devices(
    endpoints: Sequence[Endpoint], ledger: StrPath = "ledger", expect: str | None = None
) -> tuple[Judgement, Session]:
    """Challenge devices all at once, and sign the attestation into a ledger, pass or fail.

    `opledger.attest.local` and `opledger.attest.via` give endpoints. With `expect`, every device is
    held to that model, whatever it says that it is.
    """
    store, charter = Store(ledger), Charter(purpose=Purpose.ATTESTATION)
    prove = partial(attest, endpoints, terms=Terms(expected=expect))
    with notarised(store, "attest", charter, lambda root: prove(root=root)) as (session, _):
        pass
    assert session.attested
    return session.attested, session


def declare_flops(
    path: StrPath, flops: int | str, source: str = "", ledger: StrPath = "ledger"
) -> Session:
    """Sign a figure for a file or a folder that no run saved, such as a downloaded model.

    Checkpoints that descend from it include the figure, labelled as declared, also earlier ones.
    """
    if not os.path.exists(path):
        raise UsageError(
            f"{path} does not exist. For a model from the Hugging Face Hub, name its folder in the "
            "cache, by default ~/.cache/huggingface/hub/models--OWNER--NAME."
        )
    store, figure, files = Store(ledger), whole_number(flops, "FLOPS"), hash_tree(path)
    if not files:
        raise UsageError(f"{path} holds no data.")
    digests, history = {file.digest for file in files}, History(store).read(store.runs())
    for name, run in history.runs.items():
        for saved in run.checkpoints() if run.opening.purpose is Purpose.WORKLOAD else ():
            if digests <= {file.digest for file in saved.files} and not saved.at_least:
                raise UsageError(f"Run {name} saved {path}, so its FLOPs are known.")
    with notarised(store, source, Charter(purpose=Purpose.DECLARED_FLOPS)) as (session, ring):
        save = Save(text(os.path.normpath(path)), files, declared=figure)
        Journal(RingWriter(ring), 0, 1).event(SAVE, save)
    return session
