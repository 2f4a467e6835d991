"""How a ledger's runs stand. It reads each log's last seal, and checks no ops."""

from datetime import datetime
from functools import partial

from msgspec import Struct

from opledger.analysis.lineage import utc
from opledger.audit import History, Run
from opledger.audit.control import is_live
from opledger.errors import DamageError
from opledger.findings import Finding
from opledger.storage import layout
from opledger.storage.chain import read_seal
from opledger.storage.records import Purpose


class DeviceStatus(Struct, frozen=True):
    """`ops` is None if the last seal is damaged, and `exit` while the script may be running."""

    device: int
    kind: str
    ops: int | None
    exit: int | None


class LastVerdict(Struct, frozen=True):
    number: int
    time: datetime
    ok: bool
    root: str


class Status(Struct, frozen=True):
    """`state` is `live`, `closed`, `damaged`, or `open` if no launcher here answers for it."""

    run: str
    state: str
    script: str = ""
    purpose: Purpose = Purpose.WORKLOAD
    started: datetime | None = None
    devices: tuple[DeviceStatus, ...] = ()
    flops: int = 0
    checkpoints: int = 0
    verdict: LastVerdict | None = None
    findings: tuple[Finding, ...] = ()
    waits: tuple[Finding, ...] = ()


def status_of(history: History, name: str) -> Status:
    damage = (history.damage[name],) if name in history.damage else ()
    if (run := history.runs.get(name)) is None:
        return Status(name, "damaged", findings=damage)
    ranks = range(len(run.opening.devices))
    devices = tuple(history.store.each(partial(_device, history, run), ranks))
    is_damaged = damage or any(device.ops is None for device in devices)
    last = run.verdicts[-1] if run.verdicts else None
    limits = history.limit_findings(run)
    return Status(
        run=name,
        state="damaged"
        if is_damaged
        else "closed"
        if run.closed
        else "live"
        if is_live(name)
        else "open",
        script=run.opening.script,
        purpose=run.opening.purpose,
        started=utc(run.opening.time),
        devices=devices,
        flops=last.conclusion.flops.total if last else 0,
        checkpoints=sum(len(verdict.conclusion.checkpoints) for verdict in run.verdicts),
        verdict=LastVerdict(last.number, utc(last.time), last.ok and not limits, last.root.hex())
        if last
        else None,
        findings=(*damage, *run.audit_findings(), *limits),
        waits=last.waits if last else (),
    )


def _device(history: History, run: Run, rank: int) -> DeviceStatus:
    enrolled, store = run.opening.devices[rank], history.store
    if not (seals := store.count(layout.seals(run.id, rank))):
        return DeviceStatus(rank, enrolled.kind, 0, None)
    try:
        seal = read_seal(store, run.id, rank, seals - 1, enrolled.key)
    except DamageError:
        return DeviceStatus(rank, enrolled.kind, None, None)
    # A trace does not say how its script ended.
    exit = None if run.opening.purpose is Purpose.IMPORTED else seal.exit
    return DeviceStatus(rank, enrolled.kind, seal.first + seal.count, exit.status if exit else None)
