"""Examining a text of games, or of positions without moves."""

import re
from collections.abc import Iterable, Iterator

import numpy as np

from kifumill.data.inspect.sampling import TEXT_COST, Sampler
from kifumill.data.inspect.sources import Source
from kifumill.data.inspect.tally import Positions, Tally
from kifumill_core.formats.imported import Findings, ImportedGame, MinorFault, result_code
from kifumill_core.formats.scores import to_scores
from kifumill_core.formats.teacher.base import HEAD_BYTES
from kifumill_core.formats.teacher.huffman import HCP, encode_positions
from kifumill_core.formats.teacher.records import NO_WINNER
from kifumill_core.formats.teacher.screening import judge
from kifumill_core.formats.text.csa.reader import read_csa
from kifumill_core.formats.text.kif.reader import read_kif
from kifumill_core.formats.text.kifu import Fault, Kifu, replay
from kifumill_core.formats.text.kifu_import import from_kifu
from kifumill_core.formats.text.text_records import TEXT_READERS
from kifumill_core.formats.text.usi_lines import read_usi_lines
from kifumill_core.records.game import Game
from kifumill_core.shogi.packing import read_board
from kifumill_core.shogi.sfen import parse_sfen
from kifumill_core.system.text import decode_lines

_STRETCH_CHARACTERS = 1024
_FIRST_LINES: dict[object, re.Pattern[str]] = {
    read_usi_lines: re.compile(""),
    read_csa: re.compile(r"/|V[23]"),
    read_kif: re.compile("手合割"),
}
"""By reader: the lines before which a text can be cut without harm to any game."""


def examine_text(source: Source, sampler: Sampler, tally: Tally) -> None:
    """Raises KifumillError if it is no text, or has another format than its name says."""
    lines = decode_lines(source.stream, source.label)
    if len(source.head) < HEAD_BYTES:  # one stretch, which need not even be decoded
        is_taken = not sampler.gap
        sampler.count(TEXT_COST * len(source.head), None)
        if not is_taken:
            return
    else:
        lines = _sampled(lines, _FIRST_LINES.get(TEXT_READERS[source.extension]), sampler)
    for record in text_records(source, lines):
        _examine(record, tally)


def text_records(source: Source, lines: Iterable[str]) -> Iterator[Kifu | Fault]:
    """Those in the source's lines. If the first cannot be read, the source's name is doubted."""
    records, first = TEXT_READERS[source.extension](lines), None
    try:
        first = next(records, None)
    finally:
        if not isinstance(first, Kifu):
            source.check_text_format()
    if first is not None:
        yield first
    yield from records


def _sampled(
    lines: Iterable[str], first_line: re.Pattern[str] | None, sampler: Sampler
) -> Iterator[str]:
    """The lines that are not taken come out blank, so that the others keep their numbers."""
    characters = 0
    for line in lines:
        if characters >= _STRETCH_CHARACTERS and first_line and first_line.match(line):
            sampler.count(TEXT_COST * characters, None)
            characters = 0
        characters += len(line) + 1
        yield "" if sampler.gap else line
    sampler.count(TEXT_COST * characters, None)


def findings_of(record: Kifu | Fault) -> Findings:
    """A record's faults, and then its game. A legal position without moves gives neither."""
    if isinstance(record, Fault):
        yield record
    elif record.moves:
        yield from from_kifu(record)
    elif fault := replay(record)[1]:
        yield fault


def _examine(record: Kifu | Fault, tally: Tally) -> None:
    tally.records += 1
    findings = list(findings_of(record))
    for found in findings:
        if isinstance(found, ImportedGame):
            _add_game(found.game(), tally)
        else:
            is_minor = isinstance(found, MinorFault)
            tally.damage.add("minor" if is_minor else "record", found.cause, found.place)
    if isinstance(record, Kifu) and not findings:
        board, number = read_board(record.start_sfen)
        labels = (np.array([each]) for each in (np.nan, NO_WINNER, number, 0))
        tally.add(Positions(board, *labels))


def _add_game(game: Game, tally: Tally) -> None:
    start, values = parse_sfen(game.start_sfen), game.search_values
    boards = judge(HCP, encode_positions(HCP, start, game.move_codes)).boards
    winners = np.full(len(game), result_code(game) if game.has_result else NO_WINNER)
    scores = np.where(np.isnan(values), np.nan, to_scores(values))
    move_numbers = start.move_number + np.arange(len(game))
    tally.add(Positions(boards, scores, winners, move_numbers, np.diff(game.policy_offsets)))
    tally.add_games(np.array([len(game)]), winners[:1])
