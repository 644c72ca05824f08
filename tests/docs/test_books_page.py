"""Runs the `kifumill book` commands of docs/books.md on a small model, with smaller numbers."""

from pathlib import Path

import pytest

from tests.docs.pages import ROOT, shell_commands
from tests.docs.test_commands import clone, do_kifumill  # noqa: F401
from tests.kifumill.data.book.examples import START, after, read, write
from tests.models import foreign_model


@pytest.mark.slow
def test_the_page_leads_to_books():
    Path("model.onnx").write_bytes(foreign_model(0).SerializeToString())
    Path("roots.sfen").write_text("startpos moves 7g7f 3c3d\n")
    write({START: ["1g1f none 0 1 1"]}, "theirs.db")
    for _, name, *words in shell_commands(ROOT / "docs" / "books.md"):
        if name == "book":
            count = words.index("--positions") + 1
            words[count] = str(int(words[count]) // 1000)
            do_kifumill([name, *words, "--simulations", "4", "--set", "evaluator.precision=fp32"])

    assert len(read("book.db")) == 5
    assert after("7g7f 3c3d") in read("variations.db")
    assert set(read("deeper.db")) == {START, after("1g1f")}
