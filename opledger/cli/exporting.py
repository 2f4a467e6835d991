"""`opledger export`."""

import gzip
import math
from dataclasses import asdict
from typing import IO, cast

from opledger.analysis.caveats import UNVERIFIED, failed, imported
from opledger.analysis.sealed import Logs
from opledger.analysis.traces.perfetto import export
from opledger.audit import History, Run
from opledger.cli.output import replacing
from opledger.cli.reading import refusals
from opledger.cli.terminal import err, out, print_json, say, working
from opledger.errors import UsageError
from opledger.storage.imported import imported as statement_of
from opledger.storage.records import Purpose
from opledger.storage.rows import text
from opledger.storage.store import Store
from opledger.storage.streams import members
from opledger.words import plural, safe


@refusals
def show_export(
    ledger: str,
    output: str,
    name: str | None,
    ranks: str | None,
    start: float,
    end: float | None,
    json: bool,
) -> int:
    if not (0 <= start < 1e12 and start < (math.inf if end is None else end)):
        raise UsageError("--from and --to are seconds from the first op, with --from before --to.")
    store = Store.existing(ledger)
    history = History(store).read(names := store.select(name))
    with_ops = (Purpose.WORKLOAD, Purpose.IMPORTED)
    # A run that cannot be read may be the one that is meant.
    names = [
        n for n in names if n not in history.runs or history.runs[n].opening.purpose in with_ops
    ]
    if not names:
        raise UsageError(f"{f'Run {name}' if name else ledger} holds only statements, and no ops.")
    latest = max(names, key=lambda n: (n[:15], n in history.runs and history.runs[n].opening.time))
    logs = Logs(history, [latest], partial=False)
    run = history.runs[latest]
    if (start or end is not None) and (source := statement_of(run.opening)) and not source.timed:
        raise UsageError(f"Run {run.id} was imported from {source.format}, which have no times.")
    devices = _devices(ranks, run)

    with replacing(output, store) as path, path.open("wb") as plain, working("Exporting"):
        if output.lower().endswith(".gz"):
            with gzip.GzipFile("", "wb", 1, plain) as packed:
                done = export(logs, run, cast(IO[bytes], packed), devices, start, end)
        else:
            done = export(logs, run, plain, devices, start, end)

    for note in (*imported(history, [run.id]), *failed(history, [run.id])):
        err.print(safe(note), style="yellow")
    err.print(f"{UNVERIFIED} `opledger verify` does.", style="dim")
    if json:
        about = {"file": text(output), "run": run.id, "devices": len(devices), "verified": False}
        print_json(about | {"imported": run.opening.purpose is Purpose.IMPORTED} | asdict(done))
    else:
        counts = f"{plural(done.ops, 'op')} and {plural(done.arrows, 'arrow')} of run {run.id}"
        say(out, "Wrote", "bold", f"{output}: {counts} ({done.clock}).")
        out.print("Open it in Perfetto, at https://ui.perfetto.dev.", style="dim")
    return 0


def _devices(ranks: str | None, run: Run) -> list[int]:
    count = len(run.opening.devices)
    try:
        return list(range(count)) if ranks is None else members(ranks, count)
    except ValueError as error:
        raise UsageError(
            f"--devices {ranks} is not a list of this run's ranks, which go from 0 to {count - 1}. "
            "Write one like 0-7,12."
        ) from error
