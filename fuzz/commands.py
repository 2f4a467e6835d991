"""Fuzz the commands with signed lies: `python -m fuzz.commands [LEDGER] [libFuzzer's options]`.

It changes one value in a copy of the ledger, or in a made-up one, and runs a command. Each new
crash is printed once, as a row for `tests/storage/test_lies.py`.
"""

import os
import shutil
import sys
import tempfile
import traceback
from pathlib import Path

import atheris
import pyarrow as pa

with atheris.instrument_imports(include=["opledger.audit", "opledger.summaries"]):
    import opledger.audit  # noqa: F401
    from tests.forgery import (
        DELETE,
        changed,
        forged,
        places,
        readers,
        statements,
        unfold,
        varied_ledger,
    )

NUMBERS = [0, 1, -1, 2, 1 << 31, (1 << 63) - 1, -(1 << 63), 1 << 64, 10**40, 10**400, 1 << 40]
TEXTS = ["", "/", "../x", "\0", "\x1b[2J[/]", "0@5", "0@0-200000", "x/y", "9" * 5000]
TEXTS += ["NaN", "1e999999999"]
seen: set[tuple[str, int | None]] = set()


def lie(old: object, choose: atheris.FuzzedDataProvider) -> object:
    """Mostly of the type that belongs there, which gets past the decoder."""
    if isinstance(old, bool):
        return not old
    if isinstance(old, int):
        return choose.PickValueInList([*NUMBERS, old + 1, old - 1])
    if isinstance(old, float):
        return choose.PickValueInList([float("nan"), float("inf"), -1.0, 1e308, 5e-324])
    if isinstance(old, str):
        return choose.PickValueInList([*TEXTS, choose.ConsumeUnicodeNoSurrogates(12)])
    if isinstance(old, bytes):
        return choose.PickValueInList([b"", old[1:], old * 2, old[::-1]])
    if isinstance(old, list) and old:
        return choose.PickValueInList([[], old[1:], old * 2, old[::-1], None])
    if isinstance(old, dict):
        return choose.PickValueInList([DELETE, None, {f"{key}x": v for key, v in old.items()}])
    return choose.PickValueInList([*NUMBERS, "", b"", b"\x90", [0], [[0, 0]], [[9, ""]], ["x"]])


def one(data: bytes) -> None:
    choose = atheris.FuzzedDataProvider(data)
    file, place = choose.PickValueInList(PLACES)
    name = choose.PickValueInList(list(COMMANDS))
    told: list[object] = []
    try:
        honest = Path("ledger", file).read_bytes()
        changed(file, honest, place, lambda old: told.append(lie(old, choose)) or old)
        content = changed(file, honest, place, told[0])
    except (pa.ArrowException, OverflowError, TypeError, KeyError):
        return  # The file's format has no way to say it.
    with forged("ledger", file, content):
        try:
            COMMANDS[name]()
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = [each for each in frames if "/opledger/" in each.filename][-1]
            if (where := (frame.filename, frame.lineno)) not in seen:
                seen.add(where)
                row = f"({name!r}, {file!r}, {place}, {repr(told[0])[:60]})"
                print(f"CRASH {row}\n  {where} {error!r:.200}", flush=True)


if __name__ == "__main__":
    options = [word for word in sys.argv[1:] if word.startswith("-")]
    given = [os.path.abspath(word) for word in sys.argv[1:] if word not in options]
    options.insert(0, f"-artifact_prefix={os.getcwd()}/")
    os.chdir(tempfile.mkdtemp(prefix="opledger-fuzz-"))
    os.environ["XDG_CONFIG_HOME"] = os.getcwd()
    if given:
        shutil.copytree(given[0], "ledger")
    else:
        statements("ledger", ".")
        varied_ledger("ledger")
    FILES = sorted(str(f.relative_to("ledger")) for f in Path("ledger").rglob("*.*"))
    kinds: dict[object, tuple[str, tuple[str | int, ...]]] = {}
    for file in FILES:
        for place in places(unfold(file, Path("ledger", file).read_bytes())):
            # Places that differ only in an index are alike, so one stands for them all.
            kinds[file.count("/"), *(key for key in place if isinstance(key, str)), len(place)] = (
                file,
                place,
            )
    PLACES, COMMANDS = list(kinds.values()), readers("ledger", ".")
    atheris.Setup([sys.argv[0], *options], one)
    atheris.Fuzz()
