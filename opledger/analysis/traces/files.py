"""Finding the files of an import, and reading them whether or not they are compressed."""

import gzip
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from opledger.errors import UsageError
from opledger.storage.imported import Format

CHUNK = 1 << 20

_HEAD = 1 << 16
_KNOWN = {
    Format.FLIGHT_RECORDER: rb'\A\x80|"(entries|pg_config|pg_status)"\s*:',
    Format.EXECUTION_TRACE: rb'"(nodes|schema)"\s*:',
}
_OTHERS = {
    rb"(?s)\A(.{257}ustar|PK\x03\x04)": "is an archive. Unpack it, and give the files in it",
    rb'"(traceEvents|schemaVersion)"': "is a profiler's timeline, which lacks what ops read and "
    "write. Record with torch.profiler.ExecutionTraceObserver",
    rb"\A(\xff\xfe|\xfe\xff)": "was saved as UTF-16. Give the file as PyTorch wrote it",
}


def find_files(given: Sequence[str | os.PathLike[str]]) -> list[Path]:
    """A folder stands for the files directly in it. A file that is given twice counts once."""
    found: dict[Path, Path] = {}
    for path in map(Path, given):
        try:
            inside = sorted(path.iterdir()) if path.is_dir() else []
            files = [file for file in inside if file.is_file() and not file.name.startswith(".")]
            if not files and not path.is_file():
                path.stat()
                problem = "holds no files" if path.is_dir() else "is not a regular file"
                raise UsageError(f"{path} {problem}.")
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
        for file in files or [path]:
            found.setdefault(file.resolve(), file)
    return list(found.values())


def chunks(path: Path, size: int = 0) -> Iterator[bytes]:
    """A file's bytes, decompressed, as far as they go."""
    held, size = bytearray(), size or CHUNK
    try:
        with path.open("rb") as stored:
            is_packed = stored.peek(2).startswith(b"\x1f\x8b")
            # `read` would lose what it had got when it meets a cut.
            read = gzip.GzipFile(fileobj=stored).read1 if is_packed else stored.read
            while piece := read(size):
                held += piece
                if len(held) >= size:
                    yield bytes(held)
                    held.clear()
    except EOFError:
        pass
    except (gzip.BadGzipFile, zlib.error) as error:
        raise UsageError(f"{path} is a damaged gzip file: {error}.") from error
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    yield bytes(held)


def format_of(paths: Sequence[Path]) -> Format:
    """The one format of these files. An empty one, which a crash leaves, may be of either."""
    found: dict[Format, Path] = {}
    for path in paths:
        if head := next(chunks(path, _HEAD)):
            found.setdefault(_recognise(path, head), path)
    if not found:
        raise UsageError(f"{paths[0]} is empty.")
    if len(found) > 1:
        trace, dump = found[Format.EXECUTION_TRACE], found[Format.FLIGHT_RECORDER]
        raise UsageError(
            f"{trace} is an execution trace and {dump} is a Flight Recorder dump. "
            "Import each kind by itself."
        )
    return next(iter(found))


def _recognise(path: Path, head: bytes) -> Format:
    for pattern, problem in _OTHERS.items():
        if re.search(pattern, head):
            raise UsageError(f"{path} {problem}.")
    for kind, pattern in _KNOWN.items():
        if re.search(pattern, head):
            return kind
    raise UsageError(f"{path} is neither a PyTorch execution trace nor a Flight Recorder dump.")
