import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from opledger.storage.ring import Ring, create_ring
from opledger.storage.settings import Settings
from tests import simulator
from tests.recorder.state import planted


class Ran:
    def __init__(self, verdict):
        self.findings = {(finding.code, finding.devices) for finding in verdict.findings}
        self.messages = " ".join(finding.message for finding in verdict.findings)
        self.figures = verdict.conclusion.checks
        mine = ("unchecked", "unexplained-traffic")
        self.gaps = {gap.subject: gap.count for gap in verdict.conclusion.gaps if gap.code in mine}


@pytest.fixture(scope="session")
def forker(tmp_path_factory):
    environment = os.environ | planted.environment(tmp_path_factory.mktemp("link"))
    with subprocess.Popen(
        [sys.executable, "-m", "tests.recorder.state.ranks"],
        cwd=Path(__file__).parents[3],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process


@pytest.fixture
def ranks(forker, tmp_path, monkeypatch):
    """Runs a scenario on real gloo ranks, with real notaries and a coordinator but no Ray."""

    def run(name, *arguments, count=3):
        rings, settings = [], Settings(spot_check=0)

        def shared_ring(capacity):
            rings.append(create_ring(capacity))
            Ring(rings[-1]).configure(settings)
            return os.dup(rings[-1])

        monkeypatch.setattr(simulator, "create_ring", shared_ring)
        sim = simulator.Simulator(tmp_path / "ledger", count)
        paths = [f"/proc/{os.getpid()}/fd/{ring}" for ring in rings]
        print(json.dumps([paths, str(tmp_path), name, arguments]), file=forker.stdin, flush=True)
        assert json.loads(forker.stdout.readline()) == [0] * count
        for ring in rings:
            os.close(ring)
        return Ran(sim.close())

    return run
