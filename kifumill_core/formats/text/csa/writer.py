"""Writes a game as CSA 2.2, in UTF-8."""

from collections.abc import Iterator

from kifumill_core.formats.scores import SCALE
from kifumill_core.formats.text.csa.notation import PIECE_NAMES, SIGNS
from kifumill_core.formats.text.pieces import RANKS, WHITE_PIECE, hand_of, row_of, square_digits
from kifumill_core.formats.text.transcript import (
    loser_moves,
    player_names,
    scored_steps,
    without_number,
)
from kifumill_core.records.game import Game
from kifumill_core.records.values import Values
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.sfen import Setup


def write_csa(
    game: Game, start: Setup, scale: float = SCALE, scores: Values | None = None
) -> bytes:
    """One record, with no separator. The arguments are those of `scored_steps`."""
    black, white = player_names(game)
    even_game = without_number(game.start_sfen) == without_number(START_SFEN)
    lines = ["V2.2", f"N+{black}", f"N-{white}", f"$EVENT:kifumill {game.id}"]
    lines += ["PI"] if even_game else _board(start)
    lines.append(SIGNS[start.turn])
    for step, score in scored_steps(game, start, scale, scores):
        origin = "00" if step.origin is None else square_digits(step.origin)
        piece = PIECE_NAMES[step.kind_after]
        lines.append(f"{SIGNS[step.side]}{origin}{square_digits(step.target)}{piece}")
        if score is not None:
            lines.append(f"'** {score}")
    if ending := csa_ending(game, start):
        lines.append(ending)
    return "".join(f"{line}\n" for line in lines).encode()


def csa_ending(game: Game, start: Setup) -> str:
    """Empty without a result, and for the one that CSA cannot state: a bare win by the mover."""
    if game.winner is None:
        draws = {"repetition": "%SENNICHITE", "move_limit": "%JISHOGI"}
        return draws.get(game.ending, "%HIKIWAKE") if game.has_result else ""
    if game.ending == "perpetual_check":
        return "%-ILLEGAL_ACTION" if game.winner == "black" else "%+ILLEGAL_ACTION"
    if loser_moves(game, start):
        return "%TORYO"  # for mate too: cshogi reads %TSUMI as a draw
    return "%KACHI" if game.ending == "declaration" else ""


def _board(start: Setup) -> Iterator[str]:
    for rank in RANKS:
        cells = (
            SIGNS[piece // WHITE_PIECE] + PIECE_NAMES[piece % WHITE_PIECE] if piece else " * "
            for piece in row_of(start, rank)
        )
        yield f"P{rank}{''.join(cells)}"
    for side, sign in enumerate(SIGNS):
        if held := "".join(f"00{PIECE_NAMES[kind]}" * n for kind, n in hand_of(start, side)):
            yield f"P{sign}{held}"
