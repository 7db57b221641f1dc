"""Every link between the pages, and every mention of a page in the code, leads somewhere."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("benchmarks/*.md")])
SOURCE_FOLDERS = ("benchmarks", "csrc", "ddpwatch", "examples", "tests", "tools")
SOURCE_SUFFIXES = {".py", ".h", ".cpp", ".cu", ".cuh", ".yml", ".json"}
# An anchor that an f-string completes is left out.
MENTION = re.compile(r"\bdocs/[\w-]+\.md(?:#[\w-]+(?![\w{-]))?")


def prose(page: Path) -> str:
    """Returns the page without its code blocks, whose comments look like headings."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.M | re.S)


def anchors(page: Path) -> set[str]:
    """Returns the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link: str, folder: Path, page: Path | None = None) -> bool:
    path, _, anchor = link.partition("#")
    target = folder / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def broken_links(page: Path) -> list[str]:
    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [link for link in links if "://" not in link and not resolves(link, page.parent, page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_file_or_heading_is_noticed(tmp_path):
    (tmp_path / "other.md").write_text("## What's `in_sync`?\n\n```sh\n# comment\n```\n")
    good = ["#top", "other.md", "other.md#whats-in_sync", "https://example.com/x.md"]
    bad = ["#bottom", "gone.md", "other.md#top", "other.md#comment"]
    page = tmp_path / "page.md"
    page.write_text("# Top\n\n" + " ".join(f"[`text`]({link})" for link in good + bad))
    assert broken_links(page) == bad


def test_every_page_that_the_code_names_exists():
    sources = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*")]
    mentions = [
        (str(path.relative_to(ROOT)), link)
        for path in [ROOT / "setup.py", *sources]
        if path.suffix in SOURCE_SUFFIXES
        for link in MENTION.findall(path.read_text(encoding="utf-8"))
    ]
    assert mentions
    assert [(path, link) for path, link in mentions if not resolves(link, ROOT)] == []


def test_the_readme_links_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", prose(ROOT / "README.md")))
    assert linked == {page.name for page in ROOT.glob("docs/*.md")}
