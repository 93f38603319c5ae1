"""The manual's code runs and its links lead somewhere. Blocks that need a GPU are marked `py` or `sh`."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from tilec.backends.cutedsl.planner import PASS_NAMES
from tilec.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [each for each in PAGES if blocks(each, "python")], ids=lambda page: page.stem)
def test_the_code_runs(page, tmp_path, monkeypatch):
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    monkeypatch.chdir(ROOT)
    assert runpy.run_path(str(tmp_path / "page.py"))


def test_the_tutorials_commands_succeed(tmp_path, monkeypatch, capsys):
    page = ROOT / "docs/tutorial.md"
    (tmp_path / "log_softmax.py").write_text(blocks(page, "python")[0])
    monkeypatch.chdir(tmp_path)
    for line in blocks(page, "console")[0].splitlines():
        command = shlex.split(line.removeprefix("$ tilec"))
        assert main(command + ["--jobs", "0"] * (command[0] == "verify")) == 0, capsys.readouterr()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_links_lead_somewhere(page):
    def exists(file, anchor):
        target = page.parent / file if file else page
        if not anchor or not target.exists():
            return target.exists()
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        return anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    prose = re.sub(r"```.*?```|`[^`\n]*\]\([^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    assert [link for link in re.findall(r"\]\(([^):#]*)#?([^):]*)\)", prose) if not exists(*link)] == []


ARCHITECTURE = ROOT / "docs/architecture.md"


def without_numbering(text):
    """Values are numbered in order, so an unrelated line can change every number after it."""
    return re.sub(r"(?<=%)\d+|(?<=[a-z])[._]\d+\b|\s", "", text)


@pytest.mark.parametrize("block", blocks(ARCHITECTURE, "console"), ids=lambda block: block.split("\n")[0].split()[-1])
def test_the_walk_through_quotes_real_output(block, monkeypatch, capsys):
    command, quoted = block.split("\n", 1)
    monkeypatch.chdir(ROOT)
    assert main([*shlex.split(command.removeprefix("$ tilec")), "--arch", "sm_90a"]) == 0
    rest = without_numbering(capsys.readouterr().out)
    for excerpt in filter(None, without_numbering(quoted).split("…")):
        _, found, rest = rest.partition(excerpt)
        assert found, excerpt


def test_the_table_of_passes_is_the_planners_list():
    section = ARCHITECTURE.read_text().split("## The planner's passes")[1].split("\n## ")[0]
    assert tuple(re.findall(r"^\| `(\w+)`", section, re.MULTILINE)) == PASS_NAMES


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_paths_exist(page):
    paths = re.findall(r"`((?:tilec|backends|kernels|tests|examples)/[\w./]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []
