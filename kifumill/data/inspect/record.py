"""Finding one record by its number, and reading its fields. A bad record is shown as far as can be.

Records count from 1 in each file, as in every command's messages. In hcpe3, pack and texts a record
is a game.
"""

import io
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import msgspec
import numpy as np

from kifumill.data.inspect.sources import EXTENSIONS, Source
from kifumill.data.inspect.text_files import findings_of, text_records
from kifumill.data.inspect.wording import counted
from kifumill_core.formats.imported import CLAIMS, NO_POSITION, NO_SKIP, ImportedGame
from kifumill_core.formats.packing.archives import content_extension, members
from kifumill_core.formats.scores import SCALE, to_scores, to_values
from kifumill_core.formats.teacher.base import Remainder
from kifumill_core.formats.teacher.game_files import (
    GameBlock,
    GameFormat,
    at_every_byte,
    start_sfen,
)
from kifumill_core.formats.teacher.records import PositionFormat, Records
from kifumill_core.formats.teacher.scale_marks import marked_scale
from kifumill_core.formats.text.kifu import Fault, Kifu, replay
from kifumill_core.records.game import Game
from kifumill_core.shogi.notation import move_to_usi
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.progress import OnProgress, no_progress
from kifumill_core.system.text import as_text, decode_lines, printable

_RESULTS = (*CLAIMS, "unknown")


class Record(msgspec.Struct, omit_defaults=True):
    """One position with its fields. A field that the record lacks is None."""

    file: str
    record: int
    line: int | None = None
    """Where a text gives the game's start."""
    sfen: str | None = None
    in_check: bool | None = None
    move: str | None = None
    score: int | None = None
    """For the side to move, like the next two."""
    second_score: int | None = None
    value: float | None = None
    scale: float | None = None
    """At which `score` gives `value`."""
    result: str | None = None
    move_number: int | None = None
    policy: dict[str, float] | None = None
    """Each move's share of the visits, the largest first."""
    moves: list[str] | None = None
    """All of the game's."""
    move_in_game: int | None = None
    """Which of them is to be played, from 1."""
    bytes: str | None = None
    """In hex, for a record of fixed size."""
    faults: list[str] = []


def find_record(
    path: Path, number: int, move: int = 1, on_progress: OnProgress = no_progress
) -> Record:
    """Of a game, the position before its `move`.

    `path` may lead into an archive. An archive by itself stands for the first file in it.
    """
    file = next((each for each in (path, *path.parents) if each.is_file()), path)
    is_archive, wanted = content_extension(file) is None, printable(as_text(str(path)))
    for member in members(file):
        if file == path:
            is_wanted = not is_archive or member.extension in EXTENSIONS
        else:
            is_wanted = printable(str(Path(member.label))) == wanted
        if is_wanted:
            size = file.stat().st_size
            source = Source(member, lambda done: on_progress(done, size))  # noqa: B023
            return _read(source, number, move, marked_scale(file))
    raise KifumillError(f"{wanted} is no file of games or positions: check the name")


def _read(source: Source, number: int, move: int, marked: float | None) -> Record:
    known, record = source.format, Record(printable(source.label), number)
    if source.head or not source.failure:
        source.check_format()
    record.scale = marked or (known.scale if known else SCALE)
    if isinstance(known, PositionFormat):
        if move > 1:
            raise KifumillError(f"a record of {record.file} is one position: leave out --move")
        _read_position(source, known, record)
    elif isinstance(known, GameFormat):
        _read_game(source, known, record, move)
    else:
        _read_text(source, record, move)
    if record.score is None:
        record.scale = None
    else:
        record.value = round(float(to_values(record.score, record.scale)), 4)
    record.faults = [printable(fault) for fault in record.faults]
    return record


def _absent(source: Source, records: int) -> KifumillError:
    return source.failure or KifumillError(
        f"{printable(source.label)} has {counted(records, 'whole record')}: "
        + (f"give a --record from 1 to {records}" if records else "name another file")
    )


def _read_position(source: Source, known: PositionFormat, record: Record) -> None:
    size = known.record_bytes
    passed = source.skip((record.record - 1) * size)
    if len(data := source.stream.read(size)) < size:
        raise _absent(source, (passed + len(data)) // size)
    row = known.whole_records(data).copy()
    record.bytes, record.sfen = data.hex(), known.sfen(data) or None
    if not record.sfen:
        record.faults = [NO_POSITION]
        return
    position, fault = replay(Kifu(0, record.sfen))
    record.in_check = position.in_check() if position else None
    if known.is_dual_label(known.whole_records(source.head)):
        record.second_score, row["move"] = int(row["move"].view("<i2")[0]), 0
    if known.has_labels:
        _read_labels(known, row, record)
    if fault:
        record.faults = [fault.cause]


def _read_labels(known: PositionFormat, row: Records, record: Record) -> None:
    record.score, record.result = int(row["score"][0]), _RESULTS[known.winners(row)[0]]
    if code := int(known.moves(row)[0]):
        usi = move_to_usi(code)
        record.move = f"{row['move'][0]:#06x}" if usi.startswith("0x") else usi
    if known.has("ply"):
        record.move_number = int(row["ply"][0])
    findings = known.read(io.BytesIO(row.tobytes()), known.scale, NO_SKIP)
    record.faults = [found.cause for found in findings if isinstance(found, Fault)]


def _read_game(source: Source, known: GameFormat, record: Record, move: int) -> None:
    block, index = _block_with(source, known, record.record)
    data = block.data[block.bounds[index] : block.bounds[index + 1]].tobytes()
    first = int(block.plies[:index].sum())
    places, header = block.places[first : first + block.plies[index]], known.headers(block)[index]
    codes = at_every_byte(block.data, "<u2")[places].tolist()
    game = _game_among(known.examine(data, "", known.scale), record, lambda fault: fault.cause)
    record.result = _RESULTS[header["result"] & 3]
    if start := start_sfen(header["start"].tobytes(), known.first_move_numbers(block)[index]):
        _go_to_move(record, start, codes, move, game)
        if move <= len(codes):
            record.score = int(at_every_byte(block.data, "<i2")[places[move - 1] + 2])


def _block_with(source: Source, known: GameFormat, number: int) -> tuple[GameBlock, int]:
    """The block that holds a game, and the game's index in it."""
    before = 0
    for block in known.blocks(source.stream):
        if isinstance(block, Remainder):
            break
        if number <= before + len(block.plies):
            return block, number - before - 1
        before += len(block.plies)
    raise _absent(source, before)


def _read_text(source: Source, record: Record, move: int) -> None:
    number, lines = 0, decode_lines(source.stream, source.label, quiet=True)
    for number, kifu in enumerate(text_records(source, lines), 1):
        if number == record.record:
            game = _game_among(findings_of(kifu), record, ": ".join)
            if isinstance(kifu, Kifu):
                record.line = kifu.line or None
                _go_to_move(record, kifu.start_sfen, kifu.moves, move, game)
            if game:
                record.result = (game.winner or "draw") if game.has_result else "unknown"
                if move <= len(game) and not np.isnan(game.search_values[move - 1]):
                    record.score = int(to_scores(game.search_values)[move - 1])
            return
    raise _absent(source, number)


def _game_among(
    findings: Iterable[ImportedGame | Fault], record: Record, spell: Callable[[Fault], str]
) -> Game | None:
    """The game, if it is sound. The faults go into `record`."""
    found = list(findings)
    record.faults = [spell(each) for each in found if isinstance(each, Fault)]
    return next((each.game() for each in found if isinstance(each, ImportedGame)), None)


def _go_to_move(
    record: Record, start: str, codes: Sequence[int], move: int, game: Game | None
) -> None:
    """One move past the last gives the position in which the game ended."""
    position, _ = replay(Kifu(0, start, list(codes[: move - 1]), [0] * len(codes)))
    if (reached := 1 + (len(position.move_codes) if position else 0)) < move:
        raise KifumillError(
            f"record {record.record} of {record.file} has {counted(reached - 1, 'legal move')}: "
            f"give a --move from 1 to {reached}"
        )
    if position:
        record.sfen, record.in_check = position.sfen(), position.in_check()
        record.move_number = position.setup().move_number
    else:
        record.sfen = printable(start)
    if codes:
        record.moves = [move_to_usi(code) if code else "?" for code in codes]
        record.move_in_game = move
        record.move = record.moves[move - 1] if move <= len(codes) else None
    if game and move <= len(game) and (policy := game.policy(move - 1)):
        ranked = sorted(policy.items(), key=lambda entry: -entry[1])
        record.policy = {usi: round(share, 4) for usi, share in ranked}
