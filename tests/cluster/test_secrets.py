"""No private key reaches anything that a run writes or starts."""

import base64
import contextlib
from pathlib import Path

import psutil
from cryptography.hazmat.primitives.serialization import load_pem_private_key

from opledger.storage.identity import VARIABLE
from tests.commands import opledger, script

WORKLOAD = """
    import os, time
    import numpy as np
    import opledger

    ones = np.ones(4)
    np.save("ones.npy", ones)
    opledger.checkpoint("ones.npy", ones)
    print(dict(os.environ), flush=True)
    while not os.path.exists("go"):
        time.sleep(0.05)
"""


def spellings(file):
    pem = file.read_bytes()
    raw = load_pem_private_key(pem, None).private_bytes_raw()
    # Base64 of the same bytes differs with their offset.
    shifted = [base64.b64encode(bytes(n) + data)[4:-4] for n in range(3) for data in (raw, pem)]
    return [raw, raw.hex().encode(), raw.hex().upper().encode(), repr(raw)[2:-1].encode(), *shifted]


def test_the_identity_is_in_no_log_ledger_command_line_or_environment(
    folder, live, tmp_path_factory
):
    identity = tmp_path_factory.mktemp("secret") / "identity.pem"
    public = opledger("key", "new", identity, "--json").json["key"]
    secrets = spellings(identity)
    run = live(script(folder, WORKLOAD), env={VARIABLE: str(identity)})
    run.wait_for("audit 1 passed")

    seen = {}
    for process in run.processes():
        with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
            for part in ("cmdline", "environ"):
                path = Path(f"/proc/{process.pid}/{part}")
                seen[path] = path.read_bytes()
    head = next(p for p in run.processes() if "head_process.py" in " ".join(p.cmdline()))
    rays = [file for file in Path(head.cwd()).rglob("*") if file.is_file()]
    assert {"gcs_server.out", "raylet.out", "token"} <= {file.name for file in rays}
    seen |= {file: file.read_bytes() for file in rays}
    token = seen.pop(Path(head.cwd(), "token"))
    (folder / "go").touch()
    assert run.finish() == 0
    seen |= {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}

    def holders(wanted):
        return [place for place, data in seen.items() if any(each in data for each in wanted)]

    assert holders([*secrets, token]) == []
    assert folder / "output.txt" in holders([public.encode()])
    # The workload is told neither where the key is, nor where Ray's token is.
    assert "WORLD_SIZE" in run.output
    assert VARIABLE not in run.output
    assert "RAY_AUTH_TOKEN" not in run.output
    assert any(secret in identity.read_bytes() for secret in secrets)
