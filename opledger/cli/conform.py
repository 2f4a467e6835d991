"""`opledger conform`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from opledger.attest import take_inventory
from opledger.attest.conformance import proof_suite
from opledger.cli.terminal import out, print_json, say
from opledger.graph.conformance import (
    Outcome,
    Result,
    Suite,
    backend_named,
    conform,
    executor_suite,
    read_evidence,
    replay,
    write_evidence,
)
from opledger.words import plural


def suites(backend: str) -> list[Suite]:
    """All that a backend is held to. Proofs of work run on NumPy and CuPy, and not on PyTorch."""
    found = [executor_suite(backend_named(backend))]
    if backend == "numpy":
        found.append(proof_suite(None))
    elif backend == "cupy":
        found += map(proof_suite, take_inventory().gpus[:1])
    return found


def run_matrix(backend: str, folder: str, json: bool) -> int:
    results = conform(suites(backend))
    files = {
        result.check.label: str(write_evidence(result, backend, Path(folder)))
        for result in results
        if result.outcome is Outcome.DIVERGED
    }
    return _report(backend, results, files, json)


def replay_file(file: str, backend: str | None, json: bool) -> int:
    evidence = read_evidence(Path(file))
    backend = backend or evidence.header.backend
    result = replay(evidence, suites(backend))
    return _report(backend, [result], {result.check.label: file}, json)


def _report(backend: str, results: Sequence[Result], files: dict[str, str], json: bool) -> int:
    counts = Counter(result.outcome for result in results)
    failed = [result for result in results if result.outcome is not Outcome.PASSED]
    if json:
        failures = [
            {
                "label": result.check.label,
                "outcome": result.outcome,
                "reason": result.reason,
                "fingerprint": result.check.fingerprint,
                "file": files.get(result.check.label),
            }
            for result in failed
        ]
        outcomes = {outcome.value: counts[outcome] for outcome in Outcome}
        summary = {"ok": not failed, "backend": backend, "cases": len(results)}
        print_json(summary | {"outcomes": outcomes, "failures": failures})
        return int(bool(failed))

    for result in failed:
        say(out, f"{result.check.label} [{result.outcome}]", "bold red", result.reason)
    ops = len({result.check.op for result in results})
    tally = ", ".join(f"{counts[outcome]:,} {outcome}" for outcome in Outcome if counts[outcome])
    verdict = ("Failed:", "bold red") if failed else ("Passed:", "bold green")
    say(
        out,
        *verdict,
        f"{backend} ran {plural(len(results), 'case')} of {plural(ops, 'op')}: {tally}.",
    )
    if counts[Outcome.DIVERGED]:
        example = next(iter(files.values()))
        say(out, "Replay a divergence with:", "dim", f"opledger conform --replay {example}")
    return int(bool(failed))
