"""`opledger certify`."""

import contextlib
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from opledger.certify.certification import Decision, Progress, certify
from opledger.certify.compiler import Program, compile_certifier
from opledger.certify.examples import examples_for, parse_array
from opledger.certify.sampling import SHARES, Counterexample, find_counterexample
from opledger.certify.specification import Specification, built_in, from_file
from opledger.certify.translate import network_of
from opledger.certify.weights import load_weighted, named
from opledger.cli.terminal import complain, counting, err, out, print_json, say, table, working
from opledger.graph.files import read_bytes
from opledger.graph.operators.machine import NUMPY, cupy_machine
from opledger.storage.hashing import hash_bytes
from opledger.storage.robustness import Outcome, Robustness
from opledger.storage.rows import File, text

_QUIET_SECONDS = 10


class Request(NamedTuple):
    model: str
    weights: str | None
    inputs: str
    labels: str
    radius: float
    clip: tuple[float, float] | None
    ledger: str | None
    gpu: bool
    show_ir: bool


def specification(method: str | None, file: str | None) -> Specification:
    with contextlib.redirect_stdout(sys.stderr):
        return (
            built_in("deeppoly" if method is None else method) if file is None else from_file(file)
        )


def _compiled(chosen: Specification) -> Program:
    with contextlib.redirect_stdout(sys.stderr):  # A rule may print, and JSON must stay clean.
        return compile_certifier(chosen.certifier)


def show_program(chosen: Specification, json: bool) -> None:
    listing = str(_compiled(chosen))
    if json:
        print_json({"method": text(chosen.name), "ir": listing})
    else:
        print(listing)


def certify_model(chosen: Specification, request: Request, json: bool) -> int:
    program, machine = _compiled(chosen), cupy_machine() if request.gpu else NUMPY
    if request.show_ir and not json:
        print(program)
    with working("Reading the model"):
        (inputs, inputs_file), (labels, labels_file) = map(_array, (request.inputs, request.labels))
        loaded = load_weighted(request.model, request.weights)
        network = network_of(loaded.model)
        examples = examples_for(network, inputs, labels, request.radius, request.clip)
    if request.ledger is not None:
        _check_signing(request.ledger)
    if chosen.custom:
        with _progress("Testing the certifier", len(SHARES) * len(examples)) as progress:
            found = find_counterexample(program, network, examples, machine, progress)
        if found:
            return _refuse(chosen, found, json)
    with _progress("Certifying", len(examples)) as progress:
        decisions = certify(program, network, examples, machine, progress)
    result = Robustness(
        graph=loaded.graph,
        weights=loaded.weights,
        inputs=inputs_file,
        labels=labels_file,
        specification=named(hash_bytes(chosen.source), chosen.name),
        method=text(chosen.name),
        custom=chosen.custom,
        radius=request.radius,
        clip=request.clip,
        outcomes=tuple(decision.outcome for decision in decisions),
    )
    report = _report(result, decisions) | ({"ir": str(program)} if request.show_ir else {})
    if not json:
        _show(result, decisions)
    try:
        if request.ledger is not None:
            report["run"] = _sign(result, request.ledger, json)
    finally:
        if json:
            print_json(report)
    return 0


def _array(path: str) -> tuple[Any, File]:
    data = read_bytes(Path(path))
    return parse_array(data, path), named(hash_bytes(data), path)


@contextlib.contextmanager
def _progress(what: str, total: int) -> Iterator[Progress]:
    """A bar on a terminal, and elsewhere a line now and then."""
    done, said = 0, time.monotonic()

    def advance(more: int) -> None:
        nonlocal done, said
        show(done := done + more, total)
        if not err.is_terminal and time.monotonic() - said >= _QUIET_SECONDS:
            said = time.monotonic()
            err.print(f"{what}: {done:,} of {total:,}")

    with counting(what) as show:
        yield advance


def _refuse(chosen: Specification, found: Counterexample, json: bool) -> int:
    message = f"The certifier {text(chosen.name)} is unsound. {found}"
    if json:
        point = {"point": found.point.tolist()}
        print_json({"error": message, "counterexample": found._asdict() | point})
    else:
        with tempfile.NamedTemporaryFile(
            prefix="counterexample-", suffix=".npy", delete=False
        ) as f:
            np.save(f, found.point)
        message += f" The point is in {f.name}."
    complain(message)
    return 2


def _check_signing(ledger: str) -> None:
    """Fail before the work and not after it."""
    from opledger.storage.identity import identity
    from opledger.storage.store import Store

    identity()
    Store(ledger).prepare()


def _sign(result: Robustness, ledger: str, json: bool) -> str:
    from opledger.api.session import notarised
    from opledger.audit import Charter
    from opledger.storage.records import Purpose, pack
    from opledger.storage.store import Store

    charter = Charter(purpose=Purpose.ROBUSTNESS, statement=pack(result))
    with notarised(Store(ledger), "certify", charter) as (session, _):
        pass
    if not json:
        say(out, "Signed", "green", f"into {ledger}, as run {session.run}.")
    return session.run


def _report(result: Robustness, decisions: list[Decision]) -> dict[str, Any]:
    return {
        "certified": [outcome is Outcome.CERTIFIED for outcome in result.outcomes],
        "counts": result.counts,
        "predictions": [decision.predicted for decision in decisions],
        "margins": [decision.margin for decision in decisions],
        **msgspec.structs.asdict(result),
    }


def _show(result: Robustness, decisions: list[Decision]) -> None:
    rows = (
        (str(at), str(label), str(predicted), "" if margin is None else f"{margin:.4g}", outcome)
        for at, (outcome, label, predicted, margin) in enumerate(decisions)
    )
    headers = ("Input", "Label", "Predicted", "Least margin", "Result")
    table(headers, ((*row[:-1], row[-1].replace("-", " ")) for row in rows), right=range(4))
    counts = result.counts
    out.print()
    say(
        out,
        f"{result.summary}.",
        "bold yellow" if result.custom else "bold",
        f"{counts[Outcome.NOT_CERTIFIED]:,} not certified, "
        f"{counts[Outcome.MISCLASSIFIED]:,} misclassified.",
    )
