"""The manual's examples run, and its links and messages exist. docs/internals/development.md says how."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from hosts import can_make_networks, leave_the_network
from support import PATIENCE

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"^(?:<!-- (\w+):? ?([^\n]*?) ?-->\n)?```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
CPP_START = """#include <tensorbus/tensorbus.h>
using namespace tensorbus;
using namespace std::chrono_literals;
"""


class Block(NamedTuple):
    mark: str
    detail: str
    language: str
    text: str


def blocks_of(page):
    return [Block(*parts) for parts in BLOCK.findall(page.read_text())]


def pages_with(language):
    pages = [page for page in PAGES if any(block.language == language for block in blocks_of(page))]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


def steady(output):
    return re.sub(r"\d+ s ago", "N s ago", output)


class Terminal(contextlib.ExitStack):
    def start(self, command, **options):
        words = [sys.executable if word == "python" else word for word in command.split()]
        process = self.enter_context(subprocess.Popen(words, stdout=subprocess.PIPE, text=True, **options))
        self.callback(process.kill)
        return process

    def finish(self, process, wanted=None):
        output = process.communicate(timeout=2 * PATIENCE)[0]
        assert process.returncode == 0, process.args
        assert wanted is None or steady(output) == steady(wanted)


def run_program(terminal, blocks):
    """The blocks that need torchrun run a second time under that, after those before them."""
    wanted = {"", "download"} if "TENSORBUS_TEST_DOWNLOADS" in os.environ else {""}
    needs = [block.detail if block.mark == "needs" else "" for block in blocks]
    for need in {*needs} & {"", "torchrun"}:
        chosen = [block for block, its in zip(blocks, needs, strict=True) if its in wanted | {need}]
        Path("page.py").write_text("".join(f"{b.detail * (b.mark == 'given')}\n{b.text}" for b in chosen))
        if not need:
            terminal.finish(terminal.start("python page.py"))
        elif can_make_networks():
            torchrun = "python -m torch.distributed.run --master-addr=127.0.0.1 --nproc-per-node=2 page.py"
            terminal.finish(terminal.start(torchrun, preexec_fn=leave_the_network))


@pages_with("python")
def test_the_python_blocks_run_and_the_commands_print_what_is_shown(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    program, waiting = [], []
    with Terminal() as terminal:
        for block in blocks_of(page):
            if block.language == "console" and block.mark:
                for command, output in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", block.text, re.MULTILINE):
                    process = terminal.start(command)
                    if block.mark == "run":
                        terminal.finish(process, output)
                    elif output:
                        waiting.append((process, output))
                    # A reader waits for one terminal's output before it goes on in another.
                    while block.mark == "run" and waiting:
                        terminal.finish(*waiting.pop())
            elif block.language == "python":
                compile(block.text, page.name, "exec")
                if not (file := re.match(r"# (\w+\.py)\n", block.text)):
                    program.append(block)
                    continue
                Path(file[1]).write_text(block.text)
                if block.mark == "start":
                    terminal.start(f"python {file[1]}")
                else:
                    assert re.search(rf'\$ python {file[1]}|"{file[1]}"', page.read_text()), "it is never run"
        run_program(terminal, program)


@pages_with("cpp")
def test_the_cpp_blocks_compile(page):
    body = "".join(f"{block.detail}\n{block.text}" for block in blocks_of(page) if block.language == "cpp")
    body = body.replace(CPP_START, "") if CPP_START in body else f"Bus bus = connect();\n{body}"
    includes = [f"-I{ROOT}/{folder}/include" for folder in ("client", "proto", "base")]
    command = ["c++", "-std=c++20", "-fsyntax-only", *includes, "-xc++", "-"]
    subprocess.run(command, input=f"{CPP_START}int main() {{\n{body}}}\n", text=True, check=True)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_every_message_in_troubleshooting_is_in_the_source():
    files = [file for top in ("base", "proto", "client", "daemon") for file in (ROOT / top).rglob("*")]
    source = "".join(file.read_text() for file in files if file.suffix in (".cpp", ".h", ".py"))
    source = re.sub(r'"\s+f?"', "", source)
    messages = re.findall(r"^\| `(.*?)` \|", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
    assert messages
    assert [message for message in messages if message not in source] == []
