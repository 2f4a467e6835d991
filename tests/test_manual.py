"""The manual is true: its commands run or at least parse, and its figures and links hold."""

import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import typer
from markdown_it import MarkdownIt

from opledger.cli import app
from tests.commands import opledger, spawn
from tests.graph.networks import Onnx

ROOT = Path(__file__).parents[1]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [*MANUAL, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"]
PROGRAM = typer.main.get_command(app)
INLINE = re.compile(r"opledger (?!draws$|proof of work v)")  # Those two are hashed, not typed.
FLOPS = re.compile(r"\d{1,3}(?:,\d{3}){2,}|\b\d{7,}(?![\w-])")

# Every command runs unless it matches one of these. Those that do are only parsed.
NOT_RUN = {
    "is a form to fill in": r"\[|\.\.\.|\b(?!KEY|ROOT|LEDGER)[A-Z]{3,}\b",
    "names another machine": r"://|--address|--via",
    "starts Ray, or takes long": r"^opledger (run|demo|attest|prove|conform)\b",
    "needs a job that is live or hung": r"^opledger (audit|import dumps/)",
    "needs more runs or devices": r"^opledger (diff( 0 3)?|lineage merged.pt)$|checkpoints/my-run",
    "needs its own model": r"\.pt2|\*\.experts|^opledger certify$",
}


@dataclass
class Example:
    page: str
    line: str
    is_inline: bool
    shown: str = ""

    @property
    def words(self):
        return shlex.split(self.line, comments=True)[1:]

    @property
    def runs(self):
        command, rest = resolve(self.words)
        needs_more = hasattr(command, "commands") or any(each.required for each in command.params)
        needs_more |= command.name in ("sql", "explain")  # After a ledger that may be left out.
        only_a_name = self.is_inline and needs_more and all(word[0] == "-" for word in rest)
        typed = " ".join(["opledger", *self.words])
        return not only_a_name and not any(re.search(p, typed) for p in NOT_RUN.values())


def tokens(page):
    for token in MarkdownIt("commonmark").enable("table").parse(page.read_text()):
        yield from [token, *(token.children or ())]


def examples(page):
    for token in tokens(page):
        if token.type == "code_inline" and INLINE.match(token.content):
            yield Example(page.name, token.content, True)
        elif token.type == "fence":
            text = re.sub(r"\\\n|\n(?= +\[)", " ", token.content)
            for line, shown in re.findall(
                r"^(?:\$ | *)(opledger .*)\n(?=((?:(?!\$).*\n)*))", text, re.M
            ):
                yield Example(page.name, line, False, shown if token.info == "console" else "")


def resolve(words):
    """The command that the first words name, and the words after them."""
    command = PROGRAM
    while words and words[0] in getattr(command, "commands", ()):
        command, words = command.commands[words[0]], words[1:]
    return command, words


def mistakes(words):
    command, rest = resolve(words)
    if hasattr(command, "commands") and rest and not rest[0].startswith("-"):
        return [rest[0]]
    known = {name: param for param in command.params for name in param.opts + param.secondary_opts}
    wrong, rest = [], iter(rest)
    for word in rest:
        name, equals, _ = word.strip("[].").partition("=")
        if re.match("--?[a-z]", name):
            if name not in known:
                wrong += [name] * (name != "--help")
            elif not known[name].is_flag and not equals:
                next(rest, None)
        elif command.name == "run":  # The rest belongs to the script.
            break
    return wrong


def anchors(page):
    found = list(tokens(page))
    titles = [found[at + 1].content for at, t in enumerate(found) if t.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def write_inputs():
    """The files that the examples take for granted."""
    import torch

    model = Onnx(x=("batch", 2))
    model.save("model.onnx", model("MatMul", "x", model.constant(np.eye(2, dtype=np.float32))))
    for inputs, labels in ("xy", "XY"):
        np.save(inputs, np.float32([[1, 0]]))
        np.save(labels, [0])
    policy = next(t.content for t in tokens(ROOT / "docs/policies.md") if t.info == "toml")
    Path("policy.toml").write_text(policy)
    for folder in ("downloaded-model", "traces"):
        Path(folder).mkdir()
    torch.save(torch.ones(2), "downloaded-model/weights.pt")
    shutil.copy("step-60.pt", "model.pt")
    for copy in ("old", "new", "rehearsal"):
        shutil.copytree("ledger", copy)
    observer = torch.profiler.ExecutionTraceObserver().register_callback("traces/0.json")
    observer.start()
    torch.ones(2, 2) @ torch.ones(2, 2)
    observer.stop()
    observer.unregister_callback()


def faults(example, result):
    printed = result.out + result.err
    shown = FLOPS.findall(re.sub(r"\d{8}-\S+", "", example.shown))  # But for runs' ids.
    if result.status or not set(shown) <= set(FLOPS.findall(printed)):
        return f"{example.page}: {example.line}\n{printed}Exit status {result.status}.\n\n"
    return ""


def test_the_examples_run_in_order_and_print_the_figures_shown(folder, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(folder / "config"))
    shutil.copytree(ROOT / "examples", "examples")
    every = [example for page in MANUAL for example in examples(page)]
    first = next(example for example in every if example.shown)
    assert first.words[0] == "run"
    assert FLOPS.search(first.shown)
    result = spawn(*first.words, cwd=folder)
    assert result.status == 0, result.err
    wrong = faults(first, result)

    write_inputs()
    published = dict(re.findall(r"^(Root|Key): +(\S+)", result.out, re.M))
    given = {"LEDGER": "ledger", "KEY": published["Key"], "ROOT": published["Root"]}
    # Prose names the same command many times, and once will do.
    once = {each.line if each.is_inline else at: each for at, each in enumerate(every)}
    runnable = [example for example in once.values() if example.runs]
    assert len(runnable) > 25
    for example in runnable:
        wrong += faults(example, opledger(*(given.get(word, word) for word in example.words)))
    assert not wrong, wrong


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_and_options_exist(page):
    named = [example.words for example in examples(page)]
    spans = (token.content.split() for token in tokens(page) if token.type == "code_inline")
    named += [words for words in spans if words[1:] and words[0] in PROGRAM.commands]
    assert [(words, wrong) for words in named if (wrong := mistakes(words))] == []


@pytest.mark.parametrize(
    ("line", "wrong"),
    [
        ("verfy ledger", ["verfy"]),
        ("key shew", ["shew"]),
        ("verify [LEDGER] [--trusts KEY]...", ["--trusts"]),
        ("run -n 2 --legder=a train.py --steps 3", ["--legder"]),
    ],
)
def test_a_misspelt_command_or_option_is_noticed(line, wrong):
    assert mistakes(line.split()) == wrong


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in tokens(page))
    broken = []
    for link in map(urlsplit, filter(None, targets)):
        file = page.parent / unquote(link.path) if link.path else page
        if not link.scheme and (
            not file.exists() or (link.fragment and link.fragment not in anchors(file))
        ):
            broken.append(link.geturl())
    assert broken == []
