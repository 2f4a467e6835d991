"""Finding a certifier: one of ours by its name, or a user's in a file."""

import ast
import inspect
import sys
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules
from types import ModuleType
from typing import NamedTuple

from opledger.certify import certifiers
from opledger.certify.language import RULES, Certifier, SpecificationError, fields, located
from opledger.errors import UsageError
from opledger.graph.files import read_bytes

METHODS = tuple(module.name.replace("_", "-") for module in iter_modules(certifiers.__path__))
_MAX_SOURCE = 1 << 20


class Specification(NamedTuple):
    name: str
    certifier: type[Certifier]
    source: bytes
    custom: bool


def built_in(method: str) -> Specification:
    """Its source is that of its own file, and then of those that it inherits from."""
    if method not in METHODS:
        raise UsageError(f"There is no method {method!r}. Choose from {', '.join(METHODS)}.")
    (certifier,) = _defined(import_module(f"{certifiers.__name__}.{method.replace('-', '_')}"))
    family = certifier.__mro__[: certifier.__mro__.index(Certifier)]
    source = b"".join(Path(inspect.getfile(each)).read_bytes() for each in family)
    return Specification(method, certifier, source, custom=False)


def from_file(file: str) -> Specification:
    """Runs the file, whose certifier is the one that no other there derives from."""
    source = read_bytes(Path(file), _MAX_SOURCE)
    module = ModuleType("opledger_specification")
    module.__file__ = file
    sys.modules[module.__name__] = module  # Annotations that are text are looked up through this.
    try:
        tree = ast.parse(source, file)
        exec(compile(tree, file, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        if isinstance(error, SyntaxError) and error.filename == file:
            raise SpecificationError(file, error.lineno or 1, f"{error.msg}.") from error
        raise located(error, file, 1) from error
    found = _defined(module)
    if len(found) != 1:
        raise UsageError(
            f"{file} must define one subclass of opledger.certify.Certifier, and has {len(found)}."
        )
    (certifier,) = found
    lines = {node.name: node.lineno for node in ast.walk(tree) if isinstance(node, ast.ClassDef)}
    try:
        fields(certifier)
        for rule in RULES:
            if not inspect.isfunction(getattr(certifier, rule, None)):
                raise TypeError(f"{certifier.__name__} needs a method named {rule!r}.")
    except Exception as error:
        raise located(error, file, lines.get(certifier.__name__, 1)) from error
    return Specification(Path(file).name, certifier, source, custom=True)


def _defined(module: ModuleType) -> list[type[Certifier]]:
    own = {
        each
        for each in vars(module).values()
        if isinstance(each, type) and issubclass(each, Certifier)
        if each.__module__ == module.__name__
    }
    return [each for each in own if not any(each in other.__mro__[1:] for other in own)]
