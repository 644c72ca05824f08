"""The Markdown pages, and the parts of them that the tests check."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


def prose(page):
    """The page without its blocks of code."""
    return _BLOCK.sub("", page.read_text())


def shell_commands(page):
    """The words of each command in the page's `sh` blocks, in order."""
    blocks = [code for language, code in _BLOCK.findall(page.read_text()) if language == "sh"]
    lines = "".join(blocks).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]
