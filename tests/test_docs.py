"""The manual's examples run, its commands parse, and whatever it links to or names exists."""

import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from infiniops import QuantizationConfig
from infiniops.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
TOP_FOLDERS = (".ci", "backends", "configs", "docs", "examples", "infiniops", "scripts", "tests")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def examples(language):
    return [
        pytest.param(code, id=f"{page.stem}-{index}")
        for page in PAGES
        for index, code in enumerate(blocks(page, language))
    ]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def anchors(page):
    """GitHub makes a heading's anchor by dropping its punctuation and turning its spaces into hyphens."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    return broken


def missing_paths(page):
    """A path is checked if it starts at the repository's root. A `<placeholder>` in it matches any name."""
    code = " ".join(re.findall(r"`([^`]+)`", prose(page)) + blocks(page, "sh"))
    folders = "|".join(map(re.escape, TOP_FOLDERS))
    paths = re.findall(rf"(?<!\S)(?:\./)?((?:{folders})/[\w./<>*-]*)", code)
    return [path for path in paths if not any(ROOT.glob(re.sub(r"<\w+>", "*", path)))]


@pytest.mark.parametrize("code", examples("python"))
def test_python_examples_run(code):
    exec(code, {"__name__": "example"})


@pytest.mark.parametrize("text", examples("yaml"))
def test_config_examples_load(tmp_path, text):
    (tmp_path / "example.yaml").write_text(text)
    assert QuantizationConfig.load(tmp_path / "example.yaml").for_layer("model.layers.1.mlp.down_proj").scheme == "w8a8"


@pytest.mark.parametrize(
    "line",
    [
        line
        for page in PAGES
        for code in blocks(page, "sh")
        for line in re.findall(r"(?:^|-m )infiniops (.*)", code, re.M)
    ],
)
def test_commands_parse(line):
    name, *arguments = shlex.split(line, comments=True)
    assert not get_command(app).commands[name].make_context(name, arguments).args


@each_page
def test_links_and_anchors_exist(page):
    assert broken_links(page) == []


@each_page
def test_named_paths_exist(page):
    assert missing_paths(page) == []


def test_the_readme_lists_every_page():
    linked = re.findall(r"^\| \[.*?\]\((.*?)\)", prose(ROOT / "README.md"), re.M)
    assert {ROOT / path for path in linked} == set(PAGES[1:])


def test_the_checks_find_what_is_broken(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# Use `hf.load`\n[a](#use-hfload) [b](page.md#gone) [c](gone.md) [d](https://example.com) `e[0](f)`\n"
        "`docs/figures/` `infiniops/ops/<name>.py` `python scripts/gone.py`\n"
        "```sh\n# Gone\nscripts/test tests/gone.py\n```\n"
    )
    assert broken_links(page) == ["page.md#gone", "gone.md"]
    assert missing_paths(page) == ["scripts/gone.py", "tests/gone.py"]
