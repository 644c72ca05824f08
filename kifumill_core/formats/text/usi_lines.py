"""Files with a position a line: SFEN, or USI `position` commands."""

import re
from collections.abc import Iterable, Iterator

from kifumill_core.formats.scores import SCALE
from kifumill_core.formats.text.kifu import Claim, Fault, Kifu, plain, plain_lines, quote
from kifumill_core.records.game import Game
from kifumill_core.shogi.notation import START_SFEN, move_from_usi, move_to_usi
from kifumill_core.shogi.sfen import Setup
from kifumill_core.system.errors import KifumillError

_COMMENT = re.compile(r"#|;|(?:^|\s)(?://|')")
_LAST_WORDS: dict[str, Claim] = {
    "resign": "resign",
    "win": "declaration",
    "rep_draw": "repetition",
    "draw": "draw",
    "timeout": "aborted",
    "break": "aborted",
}


def read_usi_lines(lines: Iterable[str]) -> Iterator[Kifu | Fault]:
    """A game for each line that is neither blank nor a comment."""
    for line, text in position_lines(lines):
        try:
            yield parse_usi_line(text, line)
        except KifumillError as error:
            yield Fault(f"line {line}", str(error))


def position_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor comments, with their numbers from 1."""
    return ((line, text) for line, text in plain_lines(lines) if not _COMMENT.match(text))


def parse_usi_line(text: str, line: int = 1) -> Kifu:
    """`position`, `sfen`, the move number and `moves` may each be left out."""
    words = _COMMENT.split(plain(text), maxsplit=1)[0].strip('" \t').split()
    _take(words, "position")
    _take(words, "sfen")
    kifu = Kifu(line, START_SFEN if _take(words, "startpos") else _take_sfen(words, text))
    _take(words, "moves")
    for word in words:
        if word in _LAST_WORDS:
            kifu.end(_LAST_WORDS[word])
        else:
            kifu.add_move(move_from_usi(word), line)
    return kifu


def write_sfen(game: Game, start: Setup, scale: float = SCALE) -> bytes:
    """The game's `position` line. It has no result and no scores."""
    return f"{format_usi_line(game.start_sfen, game.move_codes.tolist())}\n".encode()


def format_usi_line(start_sfen: str, codes: list[int]) -> str:
    """The USI `position` command for a start and the Apery codes of the moves from it."""
    start = "startpos" if start_sfen == START_SFEN else f"sfen {start_sfen}"
    return " ".join(["position", start, *(["moves"] if codes else []), *map(move_to_usi, codes)])


def _take(words: list[str], keyword: str) -> bool:
    found = bool(words) and words[0].lower() == keyword
    if found:
        del words[0]
    return found


def _take_sfen(words: list[str], text: str) -> str:
    if len(words) < 3 or "/" not in words[0]:
        raise KifumillError(
            f"{quote(text)} is no position: write startpos, or an SFEN's board, side and hands"
        )
    fields = 4 if len(words) > 3 and words[3].isdecimal() else 3
    sfen = " ".join(words[:fields])
    if fields == 4 and not words[3].strip("0"):  # from a program that does not count moves
        sfen = " ".join([*words[:3], "1"])
    del words[:fields]
    return sfen
