"""`opledger certificate` and `opledger declare-flops`."""

import os
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import asdict, replace

from opledger.analysis.lineage import lineage_of, lineages, named
from opledger.audit import History, RunState
from opledger.audit.certificate import check_weights, issue, read_certificate, uncovered
from opledger.cli.lineage import ceiling, figure
from opledger.cli.terminal import err, out, print_json, say, show_findings
from opledger.cli.verify import verify_with_progress
from opledger.errors import UsageError
from opledger.findings import Finding
from opledger.storage.hashing import hash_tree
from opledger.storage.identity import identity, spell_key, trusted_keys
from opledger.storage.records import public_key
from opledger.storage.store import Store
from opledger.summaries import Checkpoint
from opledger.words import flops, plural


def _subject(history: History, runs: Sequence[str], name: str) -> Checkpoint:
    """A folder stands for all the checkpoints in it, under the name of the largest."""
    found = named(lineages(history, runs), name)
    if len({each.run for each in found}) > 1:
        raise UsageError(f"{name} holds checkpoints of several runs. Certify each file by itself.")
    by_name = {saved.name: saved for saved in history.checkpoints(found[0].run)}
    first, *others = (by_name[each.checkpoint] for each in found)
    if not os.path.isdir(name):
        return first
    digests = {digest for each in found for digest in each.digests}
    files = tuple(file for file in hash_tree(name) if file.digest in digests)
    unclaimed = max(each.flops_unclaimed for each in found)
    return replace(first.joined(others), files=files, unclaimed=unclaimed)


def issue_certificate(
    checkpoint: str, ledger: str, run: str | None, output: str | None, json: bool
) -> int:
    store, key = Store.existing(ledger), identity()
    history = History(store).read(store.runs())
    saved = _subject(history, store.select(run), checkpoint)
    chosen = lineage_of(saved)
    if history.runs[saved.run].opening.operator != public_key(key):
        raise UsageError(
            f"Only the operator of run {saved.run} can certify it, and that is another key."
        )
    if not saved.files:
        raise UsageError(f"Checkpoint {saved.name} has no file that could be hashed.")
    report = verify_with_progress(store, trusted_keys(), run=saved.run)
    if any(each.state in (RunState.DAMAGED, RunState.UNTRUSTED) for each in report.runs):
        show_findings(err, report.findings)
        if json:
            print_json({"ok": False, "file": None, "findings": report.findings})
        say(err, "No certificate was made:", "bold red", "the ledger does not verify.")
        return 1
    file = output or f"{os.path.basename(os.path.normpath(checkpoint))}.intoto.json"
    data = issue(saved, history, report, key)
    try:
        with Path(file).open("xb") as target:
            try:
                target.write(data)
                target.flush()
            except OSError:
                os.unlink(file)
                raise
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {error.strerror}. Name another with -o.") from error
    if json:
        print_json(
            {"ok": report.ok, "file": file, "checkpoint": chosen, "findings": report.findings}
        )
    else:
        show_findings(out, report.findings)
        say(
            out,
            "Wrote",
            "bold green",
            f"{file}: {figure(chosen)} FLOPs behind {saved.name}.",
        )
        say(out, "Key:", "bold", spell_key(public_key(key)))
    return int(not report.ok)


def check_certificate(file: str, weights: str, trust: Sequence[str], json: bool) -> int:
    certificate = read_certificate(file, trusted_keys(trust))
    others = uncovered(certificate[0], weights) if certificate else []
    if certificate is None:
        problem = (
            f"{file} was altered, or no trusted key signed it. Pass the signer's with --trust."
        )
        findings, shown, said = [Finding("untrusted-key", problem)], None, None
    else:
        statement, signer = certificate
        findings, said = check_weights(statement, weights), statement.predicate
        shown = lineage_of(statement.checkpoint(signer))
        if not said.verdict.ok:
            codes = ", ".join(said.verdict.findings)
            findings.append(Finding("failed-verdict", f"Its run has findings: {codes}."))
    if json:
        extra = {"gaps": said.gaps, "verdict": said.verdict, "root": said.root} if said else {}
        print_json(
            {"ok": not findings, "findings": findings, "checkpoint": shown, "uncovered": others}
            | extra
        )
        return int(bool(findings))
    if shown and said:
        facts = {
            "Checkpoint": shown.checkpoint,
            "Lineage": f"{figure(shown)} FLOPs",
            "Declared": f"{flops(shown.flops_declared)} of those" * bool(shown.flops_declared),
            "Unclaimed": f"{flops(shown.flops_unclaimed)} FLOPs" * bool(shown.flops_unclaimed),
            "Ceiling": f"{ceiling(shown)} FLOPs",
            "Gaps": ", ".join(said.gaps) or "none",
            "Uncovered": ", ".join(others),
            "Root": said.root,
            "Signed by": shown.signer or "",
        }
        for label, fact in facts.items():
            if fact:
                say(out, f"{label + ':':11}", "bold", fact)
    show_findings(out, findings)
    if findings:
        say(out, "NOT CERTIFIED.", "bold red")
    else:
        say(
            out,
            "Certified.",
            "bold green",
            "These are the weights, and this is their signer's word."
            + f" It says nothing of {plural(len(others), 'other file')} there." * bool(others),
        )
    return int(bool(findings))


def declare(path: str, count: str, source: str, ledger: str, json: bool) -> int:
    from opledger.api import declare_flops

    session = declare_flops(path, count, source, ledger)
    (saved,) = session.checkpoints
    if json:
        print_json(asdict(lineage_of(saved)) | {"root": session.root})
    else:
        say(
            out,
            "Declared",
            "bold green",
            f"{flops(saved.declared)} FLOPs for {path}, as {saved.name}.",
        )
        say(out, "Root:", "bold", str(session.root))
        out.print("A root from before does not cover this figure. Publish this one.", style="dim")
    return 0
