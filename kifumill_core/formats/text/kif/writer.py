"""Writes a game as KIF."""

from collections.abc import Iterator

from kifumill_core.formats.scores import SCALE
from kifumill_core.formats.text.kif.notation import LONG_NAMES, NUMERALS, PIECE_NAMES, STARTS
from kifumill_core.formats.text.pieces import (
    FILES,
    RANKS,
    WHITE_PIECE,
    Step,
    hand_of,
    row_of,
    square_digits,
)
from kifumill_core.formats.text.transcript import (
    loser_moves,
    player_names,
    scored_steps,
    without_number,
)
from kifumill_core.records.game import Game
from kifumill_core.records.values import Values
from kifumill_core.shogi.sfen import Setup

_WIDE_DIGITS = "０１２３４５６７８９"
_START_NAMES = {without_number(sfen): name for name, sfen in STARTS.items()}


def write_kif(
    game: Game, start: Setup, scale: float = SCALE, scores: Values | None = None
) -> bytes:
    """One record in Shift_JIS. The arguments are those of `scored_steps`."""
    return _text(game, start, "Shift_JIS", scale, scores).encode("cp932", errors="replace")


def write_kifu(
    game: Game, start: Setup, scale: float = SCALE, scores: Values | None = None
) -> bytes:
    """The same record in UTF-8."""
    return _text(game, start, "UTF-8", scale, scores).encode()


def _text(game: Game, start: Setup, encoding: str, scale: float, scores: Values | None) -> str:
    start_name = _START_NAMES.get(without_number(game.start_sfen))
    sides = ("先手", "後手") if start_name in (None, "平手") else ("下手", "上手")
    lines = [f"#KIF version=2.0 encoding={encoding}", f"棋戦：kifumill {game.id}"]
    lines += [f"手合割：{start_name}"] if start_name else _diagram(start)
    lines += [f"{side}：{name}" for side, name in zip(sides, player_names(game), strict=True)]
    lines.append("手数----指手---------消費時間--")
    previous = None
    for number, (step, score) in enumerate(scored_steps(game, start, scale, scores), 1):
        lines.append(f"{number:4} {_move(step, previous)}")
        if score is not None:
            lines.append(f"**評価値={score}")
        previous = step.target
    if game.has_result:
        last_move, summary = _ending(game, start, sides)
        lines += [f"{len(game) + 1:4} {last_move}"] if last_move else []
        lines.append(f"まで{len(game)}手で{summary}")
    return "".join(f"{line}\n" for line in lines)


def _diagram(start: Setup) -> Iterator[str]:
    border = f"+{'-' * 27}+"
    yield f"後手の持駒：{_hand(start, 1)}"
    yield f"  {' '.join(_WIDE_DIGITS[file] for file in FILES)}"
    yield border
    for rank in RANKS:
        cells = (
            " v"[piece // WHITE_PIECE] + PIECE_NAMES[piece % WHITE_PIECE]
            for piece in row_of(start, rank)
        )
        yield f"|{''.join(cells)}|{NUMERALS[rank]}"
    yield border
    yield f"先手の持駒：{_hand(start, 0)}"
    if start.turn:
        yield "後手番"


def _hand(start: Setup, side: int) -> str:
    held = [PIECE_NAMES[kind] + (NUMERALS[n] if n > 1 else "") for kind, n in hand_of(start, side)]
    return "　".join(held) or "なし"


def _move(step: Step, previous: int | None) -> str:
    file, rank = map(int, square_digits(step.target))
    target = "同　" if step.target == previous else _WIDE_DIGITS[file] + NUMERALS[rank]
    piece = LONG_NAMES.get(PIECE_NAMES[step.kind], PIECE_NAMES[step.kind])
    if step.origin is None:
        return f"{target}{piece}打"
    return f"{target}{piece}{'成' if step.promotes else ''}({square_digits(step.origin)})"


def _ending(game: Game, start: Setup, sides: tuple[str, str]) -> tuple[str, str]:
    """What stands in the place of one more move, and the summary."""
    if game.winner is None:
        draw = "千日手" if game.ending == "repetition" else "持将棋"
        return draw, draw
    winner, mover_lost = sides[game.winner == "white"], loser_moves(game, start)
    if game.ending == "perpetual_check":
        return "反則負け" if mover_lost else "反則勝ち", f"{winner}の反則勝ち"
    if game.ending == "declaration":
        return "入玉勝ち", f"{winner}の入玉勝ち"
    return "詰み" if game.ending == "mate" else "投了" if mover_lost else "", f"{winner}の勝ち"
