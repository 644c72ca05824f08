"""A summary as text for the terminal."""

import textwrap
from collections.abc import Sequence
from itertools import zip_longest

from kifumill.data.inspect import wording
from kifumill.data.inspect.summary import Summary
from kifumill.data.inspect.wording import Row

_WIDTH = 100
_NAME_WIDTH = 22


def summary_text(summary: Summary) -> str:
    parts = [f"{wording.files_text(summary)}.", _wrapped(wording.sample_text(summary))]
    parts.append(_table(wording.count_rows(summary)))
    if summary.positions:
        headings = ("", "positions", "", *(["games"] if summary.games else []))
        parts.append(
            _table([headings, *wording.result_rows(summary), *wording.share_rows(summary)])
        )
    if spreads := wording.spread_rows(summary):
        parts.append(_table([("", *wording.SPREAD_HEADINGS), *spreads]))
    parts.append(_wrapped(wording.scale_text(summary)))
    heading = "Damage in the sample" if summary.sample else "Damage"
    parts.append(_list(heading, list(wording.damage_lines(summary))))
    parts.append(_list("Notes", list(wording.note_lines(summary))))
    return "\n\n".join(filter(None, parts))


def _wrapped(text: str) -> str:
    return textwrap.fill(text, _WIDTH, break_on_hyphens=False)


def _list(heading: str, lines: Sequence[str]) -> str:
    return "\n  ".join([f"{heading}:", *lines]) if lines else ""


def _table(rows: Sequence[Row]) -> str:
    """The first column is set to the left, and the others to the right."""
    widths = [max(map(len, column)) + 2 for column in zip_longest(*rows, fillvalue="")][1:]
    lines = (
        name.ljust(_NAME_WIDTH) + "".join(map(str.rjust, cells, widths)) for name, *cells in rows
    )
    return "\n".join(line.rstrip() for line in lines)
