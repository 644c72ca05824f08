"""One record as text: its board in SFEN's letters, and then its fields."""

import re
import textwrap
from collections.abc import Iterator

from kifumill.data.inspect.record import Record
from kifumill_core.formats.scores import CERTAIN

_RESULTS = {"black": "Black won", "white": "White won", "draw": "draw", "unknown": "none"}
_NAME_WIDTH = 14
_WIDTH = 100


def record_text(record: Record) -> str:
    line = f", at line {record.line}" if record.line else ""
    fields = (
        textwrap.fill(
            text,
            _WIDTH if name in ("Policy", "Moves") else len(text) + _NAME_WIDTH,
            initial_indent=name.ljust(_NAME_WIDTH),
            subsequent_indent=" " * _NAME_WIDTH,
        )
        for name, text in _fields(record)
    )
    parts = [f"{record.file}, record {record.record}{line}", _board(record.sfen or "")]
    return "\n\n".join(filter(None, [*parts, "\n".join(fields)]))


def _board(sfen: str) -> str:
    """It goes by the text alone, so that a position which breaks the rules can be seen too."""
    if len(fields := sfen.split()) < 3:
        return ""
    spelled = re.sub("[1-9]", lambda gap: "." * int(gap[0]), fields[0])
    rows = [re.findall(r"\+?.", row) for row in spelled.split("/")]
    if [len(row) for row in rows] != [9] * 9:
        return ""
    held = [f"{piece}{count}" for count, piece in re.findall(r"(\d*)([A-Za-z])", fields[2])]
    black, white = (" ".join(filter(test, held)) or "-" for test in (str.isupper, str.islower))
    ranks = (
        f"{''.join(cell.rjust(3) for cell in row)}   {rank}"
        for row, rank in zip(rows, "abcdefghi", strict=True)
    )
    files = "".join(f"{file:3}" for file in range(9, 0, -1))
    return "\n".join([f"  White holds: {white}", files, *ranks, f"  Black holds: {black}"])


def _fields(record: Record) -> Iterator[tuple[str, str]]:
    if record.sfen:
        yield "SFEN", record.sfen
        side = "White" if " w " in record.sfen else "Black"
        yield "To move", f"{side}, in check" if record.in_check else side
    if record.move_number is not None:
        yield "Move number", str(record.move_number)
    if record.moves:
        place = f"move {record.move_in_game} of the record's {len(record.moves)}"
        yield "Move", f"{record.move} ({place})" if record.move else "none, as the game has ended"
    elif record.score is not None:
        yield "Move", record.move or "none"
    if record.score is not None:
        chance = f"a chance of {record.value:.1%} at a scale of {record.scale:.5g}"
        meaning = "a mate" if abs(record.score) >= CERTAIN else chance
        yield "Score", f"{record.score} for the side to move: {meaning}"
    if record.second_score is not None:
        yield "Second score", str(record.second_score)
    if record.result:
        yield "Result", _RESULTS[record.result]
    if record.policy and list(record.policy) != [record.move]:
        yield "Policy", ", ".join(f"{usi}={share:.1%}" for usi, share in record.policy.items())
    if record.moves and len(record.moves) > 1:
        yield "Moves", " ".join(record.moves)
    if record.bytes:
        yield "Bytes", f"{record.bytes[:64]} {record.bytes[64:]}".strip()
    for fault in record.faults:
        yield "Fault", fault
