"""The IR as text."""

from collections.abc import Iterator

from opledger.certify.compiler.ir import Frame, Rule, Value, ordered


def listing(rule: Rule, shaped: bool, hoisted: bool) -> Iterator[str]:
    """With `hoisted`, only what changes in a loop's steps is inside it."""
    values = [value for value in ordered(rule.values()) if value.op != "constant"]
    names = {value: f"%{at}" for at, value in enumerate(values)}

    def name(value: Value) -> str:
        return names.get(value) or f"{value.detail:g}"

    def lines(values: list[Value], step: Frame | None, indent: str) -> Iterator[str]:
        for value in values:
            if hoisted and value.step != step:
                continue
            if hoisted and value.op == "loop":
                yield f"{indent}for each layer, from the latest:"
                yield from lines(ordered(value.operands[2:]), value.detail.step, indent + "  ")
            text = f"{indent}{name(value)} = {value.op}({', '.join(map(name, value.operands))})"
            if isinstance(value.detail, str | Frame):
                text += f" {'over ' * isinstance(value.detail, Frame)}{value.detail}"
            frames = ", ".join(map(str, sorted(value.frames)))
            yield f"{text:<54} [{frames}]" if shaped or not value.operands else text

    yield from lines(values, None, "  ")
    yield from (f"  {field} <- {name(value)}" for field, value in rule.items())
