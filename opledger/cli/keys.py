"""`opledger key`. Only public keys are ever printed."""

import os
import stat
from pathlib import Path

from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat

from opledger.cli.terminal import out, print_json, say, table
from opledger.errors import UsageError
from opledger.storage.identity import (
    create_identity,
    identity,
    identity_file,
    keep_key,
    kept_folder,
    kept_keys,
    key_path,
    own_keys,
    read_key,
    spell_key,
)
from opledger.storage.records import public_key

_FORMATS = {
    "pem": (Encoding.PEM, PublicFormat.SubjectPublicKeyInfo),
    "openssh": (Encoding.OpenSSH, PublicFormat.OpenSSH),
}


def show_identity(json: bool) -> None:
    _show(public_key(identity()), identity_file(), json)


def new_identity(given: str, json: bool) -> None:
    file = key_path(given, "FILE")
    if os.path.lexists(file):
        raise UsageError(f"{given} exists, and a key never replaces a file. Choose another name.")
    try:
        key = create_identity(file)
    except OSError as error:
        raise UsageError(f"Cannot write {given}: {error.strerror}.") from error
    _show(public_key(key), file, json)


def _show(key: bytes, file: Path, json: bool) -> None:
    exposed = bool(file.stat().st_mode & stat.S_IROTH)
    if json:
        print_json({"key": spell_key(key), "file": file, "world_readable": exposed})
        return
    say(out, "Key: ", "bold", spell_key(key))
    say(out, "File:", "bold", str(file))
    if exposed:
        say(out, "Every user may read that file.", "yellow", "`chmod 600` keeps it to you.")


def export_key(form: str, output: str | None, json: bool) -> None:
    key = identity()
    text = spelt = spell_key(public_key(key))
    if form in _FORMATS:
        text = key.public_key().public_bytes(*_FORMATS[form]).decode().strip()
    if output is not None:
        _write(Path(output), f"{text}\n")
    if json:
        print_json({"key": spelt, "format": form, "text": text, "file": output})
    elif output is None:
        print(text)
    else:
        say(out, "Wrote", "bold", f"{spelt} to {output}")


def _write(file: Path, text: str) -> None:
    """A slip of the hand must not replace a private key with its public half."""
    try:
        if not file.is_file():
            file.write_text(text)
        elif file.stat().st_size != len(text) or file.read_bytes() != text.encode():
            raise UsageError(f"{file} exists and holds something else. Choose another name.")
    except OSError as error:
        raise UsageError(f"Cannot write {file}: {error.strerror}.") from error


def trust_key(given: str, name: str | None, json: bool) -> None:
    key = read_key(given)
    if name is None:
        name = next((n for n, kept in kept_keys().items() if kept == key), key.hex()[:16])
    keep_key(name, key)
    if json:
        print_json({"name": name, "key": spell_key(key)})
    else:
        say(out, "Trusting", "bold", f"{spell_key(key)} as {name}")


def untrust_key(given: str, json: bool) -> None:
    # A file that no longer holds a key stops every check, so it can be removed by its name.
    files = {file.stem: file for file in kept_folder().glob("*.pub")}
    keys = {name: _key_or_none(str(file)) for name, file in files.items()}
    key = keys[given] if given in files else _key_or_none(given)
    if key in own_keys().values():
        raise UsageError("That is your own identity, which is trusted while its file is there.")
    names = sorted(name for name in files if name == given or (key and keys[name] == key))
    if not names:
        raise UsageError("No such key is trusted. `opledger key list` shows those that are.")
    for name in names:
        try:
            files[name].unlink()
        except OSError as error:
            raise UsageError(f"Cannot remove {files[name]}: {error.strerror}.") from error
    if json:
        print_json({"names": names, "key": key and spell_key(key)})
    else:
        say(out, "No longer trusting", "bold", ", ".join(names))


def _key_or_none(given: str) -> bytes | None:
    try:
        return read_key(given)
    except UsageError:
        return None


def list_keys(json: bool) -> None:
    rows = [(None, key, file) for file, key in own_keys().items()] + [
        (name, key, kept_folder() / f"{name}.pub") for name, key in kept_keys().items()
    ]
    if json:
        print_json(
            [{"name": n, "key": spell_key(k), "own": n is None, "file": f} for n, k, f in rows]
        )
    else:
        table(["name", "key", "file"], [(n or "(you)", spell_key(k), str(f)) for n, k, f in rows])
