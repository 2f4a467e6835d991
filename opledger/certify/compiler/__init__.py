"""The compiler: from a specification to tensor programs that suit any network."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from opledger.certify.compiler.ir import Rule
from opledger.certify.compiler.listing import listing
from opledger.certify.compiler.lower import lower
from opledger.certify.compiler.rewrite import rewrite
from opledger.certify.compiler.shapes import with_broadcasts
from opledger.certify.compiler.trace import Tracer
from opledger.certify.language import RULES, Certifier

_PASSES: dict[str, Callable[[Rule], Rule]] = {
    "lowered": lower,
    "shaped": with_broadcasts,
    "rewritten": lambda rule: with_broadcasts(rewrite(rule)),
}


class Program(NamedTuple):
    stages: Mapping[str, Mapping[str, Rule]]
    """Each rule, as each stage left it."""

    @property
    def rules(self) -> Mapping[str, Rule]:
        return self.stages["rewritten"]

    def __str__(self) -> str:
        lines = []
        for stage, rules in self.stages.items():
            for name, rule in rules.items():
                shaped, hoisted = stage in ("shaped", "rewritten"), stage == "rewritten"
                lines += [f"{stage} {name}:", *listing(rule, shaped, hoisted), ""]
        return "\n".join(lines)


def compile_certifier(certifier: type[Certifier]) -> Program:
    rules = {name: Tracer(certifier).rule(name) for name in RULES}
    stages = {"traced": rules}
    for stage, change in _PASSES.items():
        rules = stages[stage] = {name: change(rule) for name, rule in rules.items()}
    return Program(stages)
