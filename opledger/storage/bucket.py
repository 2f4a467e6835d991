"""A ledger under a prefix of an S3 bucket."""

import configparser
import contextlib
import errno
import functools
import os
import re
import secrets
import threading
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any
from urllib.parse import parse_qsl

from opledger.errors import UsageError
from opledger.storage import layout
from opledger.storage.limits import check_entries, check_size
from opledger.storage.medium import UnreachableError

CONNECTIONS = 64
_connecting = threading.Lock()
_URL = re.compile(r"(?i:s3)://([\w.-]+)(/[^?]*)?(?:\?(.*))?", re.ASCII)
_ENDPOINT = re.compile(r"https?://[^\s@:/][^\s@]*")
_OPTIONS = ("endpoint_override", "scheme", "region")
_SILENCE = 5
"""Seconds without a byte, after which a request is given up. Each is tried three times."""


@dataclass(frozen=True)
class Bucket:
    """It holds no credentials. Each process finds its own, the way the AWS SDK does."""

    root: str
    """`bucket/prefix`."""
    endpoint: str | None
    region: str | None
    remote = True

    @classmethod
    def at(cls, url: str) -> "Bucket":
        match = _URL.fullmatch(url)
        options = dict(parse_qsl(match[3] or "", keep_blank_values=True)) if match else {}
        parts = [part for part in (match[2] or "").split("/") if part] if match else []
        if not match or options.keys() - _OPTIONS or {".", ".."} & {*parts}:
            # The URL is not repeated, as the fault may be a key in it.
            raise UsageError(
                "A ledger is a folder or s3://BUCKET/PREFIX, and this URL is neither. Its only "
                f"options are {', '.join(_OPTIONS)}: credentials go in the environment."
            )
        for name in (name for name, value in options.items() if not value):
            # As from a shell variable that is not set. Going on would send requests to AWS.
            raise UsageError(f"The option {name} in the ledger's URL is empty.")
        endpoint = options.get("endpoint_override") or _set("ENDPOINT_URL_S3", "ENDPOINT_URL")
        region = options.get("region") or _set("REGION", "DEFAULT_REGION")
        if not endpoint:
            endpoint, its_region = _from_profile()
            region = region or its_region
        if endpoint and "://" not in endpoint:
            endpoint = f"{options.get('scheme', 'https')}://{endpoint}"
        if endpoint and not _ENDPOINT.fullmatch(endpoint):
            raise UsageError(
                "The S3 endpoint, from the ledger's URL, AWS_ENDPOINT_URL or the AWS profile, must "
                "be http://HOST:PORT or https://HOST:PORT. Credentials go in the environment."
            )
        return cls("/".join([match[1], *parts]), endpoint and endpoint.rstrip("/"), region)

    def __str__(self) -> str:
        return f"s3://{self.root}" + (f" at {self.endpoint}" if self.endpoint else "")

    def prepare(self) -> None:
        name, probe = self.root.partition("/")[0], f"{layout.TMP}/{secrets.token_hex(16)}"
        with self._client() as client:
            # Some servers would make the bucket, and a slip of the pen would go unnoticed.
            if _is_missing(client, name):
                raise UsageError(f"Cannot write {self}: there is no bucket {name}.")
        self.create(probe, b"")
        # A role may well be allowed to add to a ledger and not to delete.
        with contextlib.suppress(UnreachableError, FileNotFoundError), self._client() as client:
            client.delete_file(f"{self.root}/{probe}")

    def create(self, path: str, data: bytes) -> None:
        """`pyarrow.fs` has no conditional write, so two writers of one path could both succeed."""
        with self._client() as client:
            try:
                client.open_input_file(f"{self.root}/{path}").close()
            except FileNotFoundError:
                # One write, since leaving `with` by an exception would publish what came before.
                with client.open_output_stream(f"{self.root}/{path}", compression=None) as file:
                    file.write(data)
                return
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)

    def read(self, path: str, at_most: int | None = None) -> bytes:
        with self._client() as client, client.open_input_file(f"{self.root}/{path}") as file:
            check_size(path, file.size())
            if at_most is not None and file.size() > at_most:
                raise ValueError(f"it is past the limit of {at_most:,} bytes")
            data: bytes = file.read()
            return data

    def names(self, path: str) -> list[str]:
        names = list(self._list(path, recursive=False))
        check_entries(len(names))
        return names

    def files(self, path: str) -> list[str]:
        found = self._list(path, recursive=True)
        return [f"{path}/{name}".removeprefix("/") for name, is_file in found.items() if is_file]

    def _list(self, path: str, recursive: bool) -> dict[str, bool]:
        from pyarrow.fs import FileSelector

        folder = f"{self.root}/{path}".rstrip("/")
        with self._client() as client:
            found = client.get_file_info(FileSelector(folder, True, recursive))
        names: dict[str, bool] = {}
        for each in found:  # A key can be a file and a prefix too.
            name = each.path[len(folder) + 1 :]
            names[name] = each.is_file or names.get(name, False)
        return names

    @contextlib.contextmanager
    def _client(self) -> Iterator[Any]:
        from pyarrow import ArrowException

        try:
            yield _connect(self.root.partition("/")[0], self.endpoint, self.region, os.getpid())
        except FileNotFoundError:
            raise
        except (OSError, ArrowException) as error:
            raise UnreachableError(
                f"Cannot reach {self}: {str(error).rstrip('.')}. Check the network, the "
                "credentials, AWS_REGION and AWS_ENDPOINT_URL."
            ) from error


def read_object(url: str, at_most: int) -> bytes:
    """One object that is no part of a ledger. Raises ValueError if it has more bytes."""
    whole = Bucket.at(url)
    folder, _, name = whole.root.rpartition("/")
    return replace(whole, root=folder or name).read(name, at_most)


def _set(*names: str) -> str | None:
    return next(filter(None, (os.environ.get(f"AWS_{name}") for name in names)), None)


def _from_profile() -> tuple[str | None, str | None]:
    """The AWS profile's endpoint for S3 and its region, if it has an endpoint.

    Arrow takes a profile's keys and not its endpoint, and would send the requests to AWS.
    """
    path = os.path.expanduser(_set("CONFIG_FILE") or "~/.aws/config")
    file = configparser.RawConfigParser(strict=False, inline_comment_prefixes="#;")
    try:
        file.read(path, "utf-8-sig")
    except (configparser.Error, UnicodeError):
        # Not the parser's words, which quote a line that may hold a key.
        raise UsageError(f"{path} is not an AWS configuration file. Correct it.") from None
    sections = {" ".join(title.split()): dict(file[title]) for title in file.sections()}
    name = _set("PROFILE", "DEFAULT_PROFILE") or "default"
    profile = sections.get(f"profile {name}") or sections.get(name, {})
    service = sections.get(f"services {profile.get('services')}", {}).get("s3", "")
    own = re.search(r"^endpoint_url *= *(\S+)", service, re.MULTILINE)
    endpoint = own[1] if own else profile.get("endpoint_url")
    return (endpoint, profile.get("region")) if endpoint else (None, None)


def _is_missing(client: Any, bucket: str) -> bool:
    from pyarrow.fs import FileType

    try:
        return bool(client.get_file_info(bucket).type == FileType.NotFound)
    except OSError:  # A role that is confined to a prefix may not ask.
        return False


@functools.lru_cache(16)
def _connect(bucket: str, endpoint: str | None, region: str | None, process: int) -> Any:
    """One pool of connections for each process. Raises OSError."""
    from pyarrow import fs, io_thread_count, set_io_thread_count

    try:
        region = region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket))
    except FileNotFoundError as error:
        raise OSError(f"there is no bucket {bucket}") from error
    with _connecting:
        # A client gets as many connections as Arrow has threads for I/O when it is made.
        set_io_thread_count(max(threads := io_thread_count(), CONNECTIONS))
        try:
            return fs.S3FileSystem(
                endpoint_override=endpoint,
                region=region,
                connect_timeout=_SILENCE,
                request_timeout=_SILENCE,
                allow_delayed_open=True,  # A small file is then one request, not three.
            )
        finally:
            set_io_thread_count(threads)
