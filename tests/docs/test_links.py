"""Every relative link in the manual leads to a file, and to a heading if it names one.

Every module that it names by its path is there too.
"""

import re
from pathlib import Path

import pytest

import kifumill
from tests.docs.pages import PAGES, ROOT, prose


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def broken_links(page):
    links = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    for link in links:
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    assert list(broken_links(page)) == []


def test_a_missing_file_or_heading_is_found(tmp_path):
    (page := tmp_path / "a.md").write_text(
        "## A run's `Elo`\n```sh\n# comment\n```\n"
        "[a](#a-runs-elo) [b](a.md#a-runs-elo) [c](b.md) [`d`](a.md#gone) [e](#comment)\n"
    )
    assert list(broken_links(page)) == ["b.md", "a.md#gone", "#comment"]


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*.md")), ids=lambda page: page.name)
def test_every_named_module_exists(page):
    packages = Path(kifumill.__file__).parents[1]  # not beside the docs, if they are from a wheel
    paths = re.findall(r"`(\w+/[\w/]+\.py)\b", prose(page))
    assert [
        path for path in paths if not ((ROOT / path).exists() or (packages / path).exists())
    ] == []
