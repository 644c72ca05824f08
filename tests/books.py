"""Files of start positions for tests."""

from pathlib import Path

from kifumill_core.formats.books.roots import play_line

SFENS = [
    " ".join([*line.split()[:3], "1"])
    for line in (Path(__file__).parent / "data" / "positions.sfen").read_text().splitlines()
]
SFENS = list(dict.fromkeys(SFENS))
MATED = "4k4/4G4/4P4/9/9/9/9/9/4K4 w - 1"


def write_book(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
    return path


def db_lines(entries):
    """A .db book's lines, from the lines of moves that follow each USI position."""
    lines = ["#YANEURAOU-DB2016 1.00"]
    for position, moves in entries.items():
        lines += [f"sfen {play_line(position).sfen()}", *moves]
    return lines
