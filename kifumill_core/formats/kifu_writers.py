"""Games as text: CSA, KIF and USI `position` lines."""

from collections.abc import Iterator

import numpy as np

from kifumill_core.formats import csa, kif
from kifumill_core.formats.pieces import WHITE_PIECE, Step, square_at, square_digits, steps
from kifumill_core.formats.scores import SCALE, to_scores
from kifumill_core.formats.usi_lines import format_usi_line
from kifumill_core.records.game import Game
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.sfen import Setup

_FILES = range(9, 0, -1)
_RANKS = range(1, 10)
_HAND_KINDS = (6, 5, 7, 4, 3, 2, 1)  # rook first
_WIDE_DIGITS = "０１２３４５６７８９"
_START_NAMES = {sfen.removesuffix(" 1"): name for name, sfen in kif.STARTS.items()}
_LONGEST_NAME = 64


def write_sfen(game: Game, start: Setup, scale: float = SCALE) -> bytes:
    return f"{format_usi_line(game.start_sfen, game.move_codes.tolist())}\n".encode()


def write_csa(game: Game, start: Setup, scale: float = SCALE) -> bytes:
    name = _player(game)
    lines = ["V2.2", f"N+{name}", f"N-{name}", f"$EVENT:kifumill {game.id}"]
    lines += ["PI"] if _without_number(game) == START_SFEN.removesuffix(" 1") else _csa_board(start)
    lines.append(csa.SIGNS[start.turn])
    for step, score in _scored_steps(game, start, scale):
        origin = "00" if step.origin is None else square_digits(step.origin)
        piece = csa.PIECE_NAMES[step.kind_after]
        lines.append(f"{csa.SIGNS[step.side]}{origin}{square_digits(step.target)}{piece}")
        if score is not None:
            lines.append(f"'** {score}")
    if ending := csa_ending(game, start):
        lines.append(ending)
    return _joined(lines).encode()


def csa_ending(game: Game, start: Setup) -> str:
    """Empty without a result, and for the one that CSA cannot state: a bare win by the mover."""
    if game.winner is None:
        draws = {"repetition": "%SENNICHITE", "move_limit": "%JISHOGI"}
        return draws.get(game.ending, "%HIKIWAKE") if game.has_result else ""
    if game.ending == "perpetual_check":
        return "%-ILLEGAL_ACTION" if game.winner == "black" else "%+ILLEGAL_ACTION"
    if _loser_moves(game, start):
        return "%TORYO"  # for mate too: cshogi reads %TSUMI as a draw
    return "%KACHI" if game.ending == "declaration" else ""


def write_kif(game: Game, start: Setup, scale: float = SCALE) -> bytes:
    return _kif_text(game, start, "Shift_JIS", scale).encode("cp932", errors="replace")


def write_kifu(game: Game, start: Setup, scale: float = SCALE) -> bytes:
    return _kif_text(game, start, "UTF-8", scale).encode()


def _csa_board(start: Setup) -> Iterator[str]:
    for rank in _RANKS:
        cells = (
            csa.SIGNS[piece // WHITE_PIECE] + csa.PIECE_NAMES[piece % WHITE_PIECE]
            if piece
            else " * "
            for piece in _row(start, rank)
        )
        yield f"P{rank}{''.join(cells)}"
    for sign, hand in zip(csa.SIGNS, start.hands.tolist(), strict=True):
        if held := "".join(f"00{csa.PIECE_NAMES[kind]}" * hand[kind - 1] for kind in _HAND_KINDS):
            yield f"P{sign}{held}"


def _kif_text(game: Game, start: Setup, encoding: str, scale: float) -> str:
    start_name = _START_NAMES.get(_without_number(game))
    sides = ("先手", "後手") if start_name in (None, "平手") else ("下手", "上手")
    lines = [f"#KIF version=2.0 encoding={encoding}", f"棋戦：kifumill {game.id}"]
    lines += [f"手合割：{start_name}"] if start_name else _kif_diagram(start)
    lines += [f"{side}：{_player(game)}" for side in sides]
    lines.append("手数----指手---------消費時間--")
    previous = None
    for number, (step, score) in enumerate(_scored_steps(game, start, scale), 1):
        lines.append(f"{number:4} {_kif_move(step, previous)}")
        if score is not None:
            lines.append(f"**評価値={score}")
        previous = step.target
    if game.has_result:
        last_move, summary = _kif_ending(game, start, sides)
        lines += [f"{len(game) + 1:4} {last_move}"] if last_move else []
        lines.append(f"まで{len(game)}手で{summary}")
    return _joined(lines)


def _kif_diagram(start: Setup) -> Iterator[str]:
    border = f"+{'-' * 27}+"
    yield f"後手の持駒：{_kif_hand(start, 1)}"
    yield f"  {' '.join(_WIDE_DIGITS[file] for file in _FILES)}"
    yield border
    for rank in _RANKS:
        cells = (
            " v"[piece // WHITE_PIECE] + kif.PIECE_NAMES[piece % WHITE_PIECE]
            for piece in _row(start, rank)
        )
        yield f"|{''.join(cells)}|{kif.NUMERALS[rank]}"
    yield border
    yield f"先手の持駒：{_kif_hand(start, 0)}"
    if start.turn:
        yield "後手番"


def _kif_hand(start: Setup, side: int) -> str:
    counts = ((kind, start.hands[side, kind - 1]) for kind in _HAND_KINDS)
    held = [kif.PIECE_NAMES[kind] + (kif.NUMERALS[n] if n > 1 else "") for kind, n in counts if n]
    return "　".join(held) or "なし"


def _kif_move(step: Step, previous: int | None) -> str:
    file, rank = map(int, square_digits(step.target))
    target = "同　" if step.target == previous else _WIDE_DIGITS[file] + kif.NUMERALS[rank]
    piece = kif.LONG_NAMES.get(kif.PIECE_NAMES[step.kind], kif.PIECE_NAMES[step.kind])
    if step.origin is None:
        return f"{target}{piece}打"
    return f"{target}{piece}{'成' if step.promotes else ''}({square_digits(step.origin)})"


def _kif_ending(game: Game, start: Setup, sides: tuple[str, str]) -> tuple[str, str]:
    """What stands in the place of one more move, and the summary."""
    if game.winner is None:
        draw = "千日手" if game.ending == "repetition" else "持将棋"
        return draw, draw
    winner, loser_moves = sides[game.winner == "white"], _loser_moves(game, start)
    if game.ending == "perpetual_check":
        return "反則負け" if loser_moves else "反則勝ち", f"{winner}の反則勝ち"
    if game.ending == "declaration":
        return "入玉勝ち", f"{winner}の入玉勝ち"
    return "詰み" if game.ending == "mate" else "投了" if loser_moves else "", f"{winner}の勝ち"


def _scored_steps(game: Game, start: Setup, scale: float) -> Iterator[tuple[Step, int | None]]:
    """Scores are from Black's side."""
    scores = to_scores(game.search_values, scale).tolist()
    absent = np.isnan(game.search_values).tolist()
    for ply, step in enumerate(steps(start, game.move_codes.tolist())):
        yield step, None if absent[ply] else -scores[ply] if step.side else scores[ply]


def _player(game: Game) -> str:
    """The worker's name, without what ends a line or a statement or starts a comment."""
    name = game.worker[:_LONGEST_NAME]
    return "".join(c if c.isprintable() and c not in ",'，" else "_" for c in name) or "kifumill"


def _loser_moves(game: Game, start: Setup) -> bool:
    return (start.turn + len(game)) % 2 == (game.winner == "black")


def _row(start: Setup, rank: int) -> list[int]:
    return [int(start.board[square_at(file, rank)]) for file in _FILES]


def _without_number(game: Game) -> str:
    return " ".join(game.start_sfen.split()[:3])


def _joined(lines: list[str]) -> str:
    return "\n".join(lines) + "\n"
