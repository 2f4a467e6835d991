"""Prints a judged attestation, with what was proven kept apart from what was only said."""

from typing import Any

from msgspec.structs import asdict, astuple

from opledger.attest import Judgement
from opledger.attest.attestation import Link
from opledger.attest.judgement import Standing
from opledger.attest.terms import Capacity
from opledger.cli.devices import host_line
from opledger.cli.terminal import out, say, show_findings, show_gaps, table
from opledger.words import UNKNOWN, figure, plural, rate, size


def attestation_json(judgement: Judgement) -> dict[str, Any]:
    return {
        "ok": judgement.ok,
        "devices": [_device_json(standing) for standing in judgement.devices],
        "proven_total": judgement.total,
        "links": [_link_json(link) for link in judgement.links],
        "findings": judgement.findings,
        "gaps": [asdict(gap) | {"message": gap.message} for gap in judgement.gaps],
    }


def show_attestation(judgement: Judgement) -> None:
    show_devices(judgement)
    show_gaps(judgement.gaps)
    show_findings(out, judgement.findings)
    if judgement.ok:
        passed = f"{plural(len(judgement.devices), 'device')} passed"
        if free := sum(each.claimed is None for each in judgement.devices):
            passed += f", {free:,} held to no model. To name one, pass --expect"
        say(out, "Attested.", "bold green", f"{passed}.")
    else:
        say(out, "NOT ATTESTED:", "bold red", f"{plural(len(judgement.findings), 'finding')}.")


def show_devices(judgement: Judgement) -> None:
    if judgement.devices:
        _show_proven(judgement)
        _show_reported(judgement)


def _device_json(standing: Standing) -> dict[str, Any]:
    said = standing.reported
    return {
        "device": standing.slot,
        "ok": standing.ok,
        "proven": standing.proven,
        "claimed": standing.claimed,
        "self_reported": said
        and asdict(said.device)
        | {"host": said.host, "code": said.code.hex(), "utilisation": standing.utilisation},
    }


def _link_json(link: Link) -> dict[str, Any]:
    figures = link.reported and asdict(link.reported)
    ends = {"source": link.source, "target": link.target}
    return ends | {"self_reported": figures, "failure": link.failure}


def _show_proven(judgement: Judgement) -> None:
    say(out, "Proven,", "bold", "by the challenger's clock (and as a share of the model's claim):")
    rows = [
        [str(each.slot), _result(each), *_figures(each.proven, each.claimed)]
        for each in judgement.devices
    ]
    if len(rows) > 1 and judgement.total:
        rows.append(["Together", "", *_figures(judgement.total, None)])
    table(["Device", "Result", "int8 TOPS", "Memory", "Bandwidth"], rows, right=(2, 3, 4))
    out.print()


def _result(standing: Standing) -> str:
    return "FAILED" if not standing.ok else "passed" if standing.claimed else "passed, no claim"


def _figures(proven: Capacity | None, claimed: Capacity | None) -> list[str]:
    if proven is None:
        return [UNKNOWN] * 3
    cells = [figure(proven.tops), size(proven.memory_bytes), rate(proven.bytes_per_second)]
    if claimed is None:
        return cells
    pairs = zip(cells, astuple(proven), astuple(claimed), strict=True)
    return [f"{cell} ({reached / claim:.0%})" for cell, reached, claim in pairs]


def _show_reported(judgement: Judgement) -> None:
    described = [(each, each.reported) for each in judgement.devices if each.reported]
    if not described:
        return
    say(out, "Self-reported,", "bold", "and not proven:")
    rows = (
        [
            str(each.slot),
            said.device.kind.upper(),
            said.device.name,
            said.host.name,
            size(said.device.memory_bytes),
            f"{each.utilisation.mean}%" if each.utilisation else UNKNOWN,
            said.code.hex()[:12],
        ]
        for each, said in described
    )
    table(["Device", "Kind", "Name", "Host", "Memory", "SM use", "Code"], rows, right=(4, 5))
    for host in dict.fromkeys(said.host for _, said in described):
        say(out, "Host:", "bold", host_line(host))
    for link in judgement.links:
        if measured := link.reported:
            trip = f"{figure(measured.round_trip_ns / 1e6)} ms round trip"
            label = f"Network, device {link.source} to {link.target}:"
            say(out, label, "bold", f"{rate(measured.bytes_per_second)}, {trip}")
    out.print()
