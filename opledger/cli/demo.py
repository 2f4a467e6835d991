"""`opledger demo`."""

import contextlib
import importlib.resources
import importlib.util
import shlex
import shutil
import tempfile
from pathlib import Path

from opledger.audit import Charter, verify
from opledger.cli.run import Announcer, report_run
from opledger.cli.terminal import err, out, print_json, say
from opledger.cli.verify import report_json, show_report
from opledger.cluster import Job, Shape, launch
from opledger.errors import UsageError
from opledger.storage import layout
from opledger.storage.identity import trusted_keys
from opledger.storage.settings import Settings
from opledger.storage.store import Store


def run_demo(folder: str, json: bool) -> int:
    if importlib.util.find_spec("torch") is None:
        raise UsageError("The demo trains with PyTorch. Install opledger with its `torch` extra.")
    console = err if json else out
    ledger = Path(folder, "ledger")
    store = Store(ledger)
    store.prepare()

    say(console, "1. Train on two ranks:", "bold cyan", "opledger run -n 2 train.py")
    script = str(importlib.resources.files("opledger.demo") / "train.py")
    job = Job(script, shape=Shape(2, gpus=False), charter=Charter(settings=Settings()), quiet=json)
    with contextlib.chdir(folder):
        outcome = launch(job, store.location, Announcer(store.location))
    run = report_run(store, outcome, show=not json)
    if outcome.failed:
        if json:
            print_json({"ok": False, "run": run})
        return 3

    console.print()
    say(console, "2. Verify from the files alone:", "bold cyan", "opledger verify")
    honest = verify(store, trusted_keys(), run=outcome.run)
    if not json:
        show_report(honest)

    console.print()
    say(console, "3. Change one byte in a copy, and verify that:", "bold cyan")
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copytree(ledger, Path(scratch, "ledger")))
        segment = copy / layout.segment(outcome.run, device=1, index=0)
        data = bytearray(segment.read_bytes())
        data[len(data) // 2] ^= 1
        segment.write_bytes(data)
        altered = verify(Store(copy), trusted_keys(), run=outcome.run)

    ok = run["ok"] and honest.ok and not altered.ok
    if json:
        reports = {"verified": report_json(honest), "altered": report_json(altered)}
        print_json({"ok": ok, "ledger": str(ledger), "run": run, **reports})
    else:
        show_report(altered)
        out.print()
        if ok:
            say(out, "The change was caught.", "bold green", "The real ledger is yours to explore:")
            out.print(f"  opledger lineage {shlex.quote(str(ledger))}")
            query = "select op, sum(flops) from ops group by 1 order by 2 desc limit 5"
            out.print(f'  opledger sql {shlex.quote(str(ledger))} "{query}"')
    return int(not ok)
