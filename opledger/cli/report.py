"""`opledger report`."""

from collections.abc import Sequence
from typing import Any

from opledger.analysis.report.contents import gather
from opledger.analysis.report.page import render
from opledger.analysis.report.verdict import Basis, headline
from opledger.audit import Report
from opledger.audit.late import with_late_gaps
from opledger.audit.samples import with_samples
from opledger.cli.output import replacing
from opledger.cli.terminal import out, print_json, say
from opledger.cli.verify import report_json, verify_options, verify_with_progress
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
    basis = Basis(keys, set(own_keys().values()), run, options["root"], options["policy"])

    def verify(**more: Any) -> Report:
        report = verify_with_progress(store, keys, **options, **more)
        report = report if samples is None else with_samples(report, store, samples)
        return with_late_gaps(report, options["policy"])

    with replacing(output, store) as file:
        contents = gather(store, basis, verify)
        file.write_text(render(contents), encoding="utf-8")
    report = contents.report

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
