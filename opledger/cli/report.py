"""`opledger report`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opledger.analysis.report import Basis, gather, render
from opledger.analysis.report.verdict import headline
from opledger.audit import Report
from opledger.audit.samples import with_samples
from opledger.cli.terminal import out, print_json, say
from opledger.cli.verify import report_json, verify_options, verify_with_progress
from opledger.errors import UsageError
from opledger.storage import layout
from opledger.storage.identity import own_keys, trusted_keys
from opledger.storage.rows import text
from opledger.storage.store import Store
from opledger.words import plural


def write_report(
    ledger: str,
    output: str,
    run: str | None,
    trust: Sequence[str],
    root: str | None,
    policy: str | None,
    parents: Sequence[str],
    samples: str | None,
    json: bool,
) -> int:
    store, keys = Store.existing(ledger), trusted_keys(trust)
    options = verify_options(keys, run, root, policy, parents)
    _check_output(output, store)
    basis = Basis(keys, set(own_keys().values()), run, options["root"], options["policy"])

    def verify(**more: Any) -> Report:
        report = verify_with_progress(store, keys, **options, **more)
        return report if samples is None else with_samples(report, store, samples)

    contents = gather(store, basis, verify)
    report, page = contents.report, render(contents)
    try:
        Path(output).write_text(page, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error.strerror}.") from error

    if json:
        stragglers = [
            {"run": detail.entry.report.run, **each._asdict()}
            for detail in contents.details
            for each in detail.lateness.stragglers
        ]
        print_json({"file": text(output), **report_json(report), "stragglers": stragglers})
    else:
        gaps = plural(sum(len(each.gaps) for each in report.runs), "gap")
        counts = f"{plural(len(report.findings), 'finding')} and {gaps}"
        style = "bold green" if report.ok else "bold red"
        say(out, f"{headline(report)}:", style, f"{counts}. Wrote {output}.")
    return int(not report.ok)


def _check_output(output: str, store: Store) -> None:
    """Before the work, which may take minutes."""
    target = Path(os.path.realpath(output))
    if "://" in output:
        problem = "the page is written to a local file"
    elif os.path.isdir(target) or output.endswith("/"):
        problem = "it is a folder. Name a file, such as report.html"
    elif not os.path.isdir(target.parent):
        problem = "its folder does not exist"
    elif not os.access(target if os.path.exists(target) else target.parent, os.W_OK):
        problem = "you may not write there"
    elif any(
        target.is_relative_to(os.path.realpath(f"{store.location}/{top}"))
        for top in (layout.OPS, layout.RUNS, layout.TMP)
    ):
        problem = "a file there would damage the ledger. Choose another folder"
    else:
        return
    raise UsageError(f"Cannot write {output}: {problem}.")
