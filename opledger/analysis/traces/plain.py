"""Unpickling plain data: dictionaries, lists, strings and numbers. No code runs."""

import io
import pickle
from collections.abc import Callable
from typing import Any, NoReturn


class RefusedError(Exception):
    """A pickle names a class or a function."""


def _as_list(load: Callable[[Any], None]) -> Callable[[Any], None]:
    """A tuple can be a key, and the hash of a deeply nested one overflows the stack."""

    def load_list(unpickler: Any) -> None:
        load(unpickler)
        unpickler.stack[-1] = list(unpickler.stack[-1])

    return load_list


class _Unpickler(pickle._Unpickler):
    """The one in Python. The one in C sizes its memo by an index that the file chooses."""

    dispatch = pickle._Unpickler.dispatch | {
        code[0]: _as_list(pickle._Unpickler.dispatch[code[0]])
        for code in (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
    }

    def find_class(self, module: str, name: str) -> NoReturn:
        raise RefusedError(f"{module}.{name}")

    def get_extension(self, code: int) -> NoReturn:
        raise RefusedError(f"the extension {code}")

    def load_bytearray8(self) -> NoReturn:
        raise RefusedError("bytearray")

    dispatch[pickle.BYTEARRAY8[0]] = load_bytearray8


def load_plain(data: bytes) -> Any:
    """Tuples come back as lists. Raises ValueError if the pickle is cut off or damaged."""
    try:
        return _Unpickler(io.BytesIO(data)).load()
    except RefusedError:
        raise
    except Exception as error:  # Its documentation sets no bound on what unpickling raises.
        raise ValueError(error) from error
