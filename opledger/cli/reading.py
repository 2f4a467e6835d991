"""What `sql`, `explain` and `diff` share: opening a ledger, and saying how far to believe it."""

import functools
from collections.abc import Callable, Sequence, Set
from typing import ParamSpec

from opledger.analysis.caveats import UNVERIFIED, failed, imported
from opledger.analysis.ledger import Ledger
from opledger.analysis.sealed import LedgerError
from opledger.cli.terminal import err, show_findings, working
from opledger.errors import UsageError
from opledger.storage.identity import trusted_keys
from opledger.storage.store import Store
from opledger.words import safe

P = ParamSpec("P")


def opened(
    ledger: str,
    run: str | None,
    verify: bool = False,
    trust: Sequence[str] = (),
    partial: bool = False,
) -> Ledger:
    if trust and not verify:
        raise UsageError("--trust is only checked with --verify.")
    store, report = Store.existing(ledger), None
    if verify:
        from opledger.cli.verify import verify_with_progress

        report = verify_with_progress(store, trusted_keys(trust), run=run)
    with working("Reading the ledger"):
        return Ledger(store, run, report, partial)


def show_caveats(sources: Sequence[Ledger], advice: str, only: Set[str] | None = None) -> None:
    """Of all runs that were opened, or of some."""
    for source in sources:
        runs = [run for run in source.runs if only is None or run in only]
        for note in (*imported(source.history, runs), *failed(source.history, runs)):
            err.print(safe(note), style="yellow")
    if not all(source.verified for source in sources):
        err.print(f"{UNVERIFIED} {advice}", style="dim")


def refusals(command: Callable[P, int]) -> Callable[P, int]:
    """Findings that leave a command without an answer are its output, with exit status 1."""

    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> int:
        try:
            return command(*args, **kwargs)
        except LedgerError as error:
            show_findings(err, error.findings)
            err.print("No answer is given, because of these findings.", style="bold red")
            return 1

    return run
