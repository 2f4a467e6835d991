"""The operator's identity key, and the public keys that a verifier trusts.

A private key is only ever named by its file's path, and no message repeats one.
"""

import contextlib
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import platformdirs
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from opledger.errors import UsageError
from opledger.storage.records import public_key

VARIABLE = "OPLEDGER_IDENTITY"

_MAX_FILE = 1 << 16
_NOT_A_KEY = (ValueError, TypeError, UnsupportedAlgorithm)
# PEM, the bodies of its two kinds, and PEM in base64, as a Kubernetes manifest holds it.
_PRIVATE = re.compile("PRIVATE KEY|MC4CAQAwBQYDK2VwBCIE|b3BlbnNzaC1rZXktdjE|LS0tLS1CRUdJTi")


class _Chosen(NamedTuple):
    file: Path
    key: Ed25519PrivateKey


_chosen: list[_Chosen] = []


@contextlib.contextmanager
def using_identity(file: str | os.PathLike[str]) -> Iterator[None]:
    """Make this the process's identity for a while. It is read once, so it may be a pipe."""
    path = key_path(file, "The identity's path")
    _chosen.append(chosen := _Chosen(path, _load(path)))
    try:
        yield
    finally:
        _chosen.remove(chosen)


def identity_is_explicit() -> bool:
    """Whether the operator named the identity. If not, it is made here, and ends with this disk."""
    return bool(_chosen or os.environ.get(VARIABLE))


def identity_file() -> Path:
    if _chosen:
        return _chosen[-1].file
    return key_path(os.environ[VARIABLE], VARIABLE) if identity_is_explicit() else _default_file()


def identity() -> Ed25519PrivateKey:
    """The operator's key. Unless one is named, it is made on first use."""
    if _chosen:
        return _chosen[-1].key
    file = identity_file()
    if not identity_is_explicit() and not os.path.exists(file):
        try:
            # Of two first runs that start together, both use the key of the one that links first.
            with contextlib.suppress(FileExistsError):
                create_identity(file)
        except OSError as error:
            raise UsageError(
                f"Cannot make the identity key {file}: {error.strerror}. Set XDG_CONFIG_HOME to a "
                f"folder that you can write, or {VARIABLE} to a key's file."
            ) from error
    return _load(file)


def create_identity(file: Path) -> Ed25519PrivateKey:
    key = Ed25519PrivateKey.generate()
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    _create_once(file, pem)
    return key


def without_identity(environment: Mapping[str, str]) -> dict[str, str]:
    """An environment for a workload or for Ray, which need not even know where the key is."""
    return {name: value for name, value in environment.items() if name != VARIABLE}


def key_path(given: str | os.PathLike[str], what: str) -> Path:
    if _PRIVATE.search(os.fspath(given)):
        raise UsageError(
            f"{what} holds a key, and must name its file. Other processes can read command lines "
            "and environments, so replace that key. In Kubernetes, mount the secret as a volume."
        )
    if not os.fspath(given):
        raise UsageError(f"{what} is empty.")
    return Path(os.path.expanduser(given)).absolute()


def _default_file() -> Path:
    return platformdirs.user_config_path("opledger") / "identity.pem"


def _read(file: str | Path) -> str:
    try:
        with open(file, encoding="utf-8-sig", errors="replace") as opened:
            return opened.read(_MAX_FILE).strip()
    except IsADirectoryError:
        raise UsageError(f"{file} is a folder. Name the key's file in it.") from None
    except OSError as error:
        raise UsageError(f"Cannot read the key {file}: {error.strerror}.") from error


def _load(file: Path) -> Ed25519PrivateKey:
    data = _read(file).encode()
    for load in (serialization.load_pem_private_key, serialization.load_ssh_private_key):
        with contextlib.suppress(*_NOT_A_KEY):
            if isinstance(key := load(data, None), Ed25519PrivateKey):
                return key
    advice = (
        "Restore it, or move it away to have a new identity made."
        if file == _default_file()
        else "`opledger key new FILE` makes one."
    )
    raise UsageError(
        f"{file} is not an unencrypted Ed25519 private key, as PEM or OpenSSH in UTF-8. {advice}"
    )


def _create_once(file: Path, data: bytes) -> None:
    """Only its owner can read the file. Raises FileExistsError rather than replace one."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=file.parent) as temporary:
        temporary.write(data)
        temporary.flush()
        os.fsync(temporary.fileno())
        os.link(temporary.name, file)


def spell_key(key: bytes) -> str:
    return f"ed25519:{key.hex()}"


def read_key(given: str) -> bytes:
    """A public key, from its text or its file's path."""
    text = _read(given) if os.path.exists(given) else given.strip()
    if match := re.fullmatch(r"(?:ed25519:)?([0-9a-f]{64})", text.lower()):
        return bytes.fromhex(match[1])
    if _PRIVATE.search(text):
        raise UsageError(
            f"{given if os.path.exists(given) else 'The key given'} is a private key, which only "
            "its owner should have. `opledger key export` gives the public one."
        )
    if text.count("-----BEGIN") + text.count("ed25519") > 1 and "\n" in text:
        raise UsageError("That is more than one key. Give each by itself.")
    for load in (serialization.load_pem_public_key, serialization.load_ssh_public_key):
        with contextlib.suppress(*_NOT_A_KEY):
            if isinstance(key := load(text.encode(errors="replace")), Ed25519PublicKey):
                return key.public_bytes_raw()
    problem = "is not a public key" + ", and no file has that name" * (not os.path.exists(given))
    raise UsageError(
        f"{given} {problem}. Give `ed25519:` and 64 hexadecimal digits, as `opledger key show` "
        "prints it, or a UTF-8 file with that text or an Ed25519 key as PEM or OpenSSH."
    )


def own_keys() -> dict[Path, bytes]:
    """The identity in use and the one in the config folder, by file. This makes neither."""
    own = {identity_file(): public_key(identity())} if identity_is_explicit() else {}
    if os.path.exists(file := _default_file()):
        own[file] = public_key(_load(file))
    return own


def kept_keys() -> dict[str, bytes]:
    """Others' keys that this user has chosen to trust, by name."""
    return {file.stem: read_key(str(file)) for file in sorted(kept_folder().glob("*.pub"))}


def kept_folder() -> Path:
    return platformdirs.user_config_path("opledger") / "trusted"


def keep_key(name: str, key: bytes) -> None:
    if not re.fullmatch(r"\w[\w.@ -]{0,59}", name):
        raise UsageError("A key's name has up to 60 letters, digits, spaces and the signs . @ _ -.")
    try:
        _create_once(kept_folder() / f"{name}.pub", f"{spell_key(key)}\n".encode())
    except OSError as error:
        if name not in kept_keys():
            raise UsageError(f"Cannot write in {kept_folder()}: {error.strerror}.") from error
        if kept_keys()[name] != key:
            raise UsageError(
                f"Another key is trusted as {name}. Choose another name, or untrust that one."
            ) from error


def trusted_keys(given: Iterable[str] = ()) -> frozenset[bytes]:
    """This user's identities, the keys that they keep, and each one given as text or a path."""
    return frozenset([*own_keys().values(), *kept_keys().values(), *map(read_key, given)])
