"""The manual's examples run and its links lead somewhere. A block marked `py`, not `python`, is a fragment."""

import re
from pathlib import Path

import pytest
from conftest import DEVICES, open_or_skip
from prerequisites import require_module

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}


def examples(page):
    """The page as one program, with each line of code under its own number."""
    pieces = re.split(r"^```python$(.*?)^```$", PAGES[page].read_text("utf-8"), flags=re.M | re.S)
    return "".join(piece if i % 2 else "\n" * piece.count("\n") for i, piece in enumerate(pieces))


def prose(path):
    return re.sub(r"^```.*?^```$", "", path.read_text("utf-8"), flags=re.M | re.S)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def runs():
    """cpu is the default with no GPU. A page that asks for the backend has lines that only a GPU's reader runs."""
    for page in PAGES:
        if code := examples(page).strip():
            yield from ((page, name) for name in DEVICES if name != "wgpu" or ".backend" in code)


@pytest.mark.parametrize(("page", "default"), list(runs()))
def test_examples_run(page, default, monkeypatch, tmp_path):
    code = examples(page)
    for library in re.findall(r"^(?:import|from) (torch|transformers)\b", code, re.M):
        require_module(library)
    monkeypatch.setenv("BARACUDA_DEVICE", open_or_skip(default).name)
    monkeypatch.chdir(tmp_path)
    exec(compile(code, PAGES[page], "exec"), {"__name__": "__main__"})


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(PAGES[page])):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_readme_lists_each_page():
    assert set(re.findall(r"^\| \[.*\]\(docs/(.*)\)", prose(PAGES["README.md"]), re.M)) == set(PAGES) - {"README.md"}


def test_ci_runs_the_readmes_test_command():
    (command,) = re.findall(r"\.venv/bin/(pytest.*)", PAGES["README.md"].read_text("utf-8"))
    assert f"\n{command} " in (ROOT / ".ci" / "run").read_text("utf-8")
