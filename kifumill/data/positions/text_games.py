"""Text records as `Plies`, and `Plies` as text records. Scores never pass through chances."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from kifumill.data.positions.kinds import Kind
from kifumill_core.formats.imported import CLAIMS, ImportedGame
from kifumill_core.formats.scores import rescaled, to_scores
from kifumill_core.formats.teacher import hcpe3
from kifumill_core.formats.teacher.huffman import HCP, Codec, encode_positions
from kifumill_core.formats.teacher.plies import WINNER_BITS, Plies, played_visits
from kifumill_core.formats.teacher.records import NO_WINNER
from kifumill_core.formats.teacher.screening import decode_sfens
from kifumill_core.formats.text.csa.writer import csa_ending, write_csa
from kifumill_core.formats.text.kif.writer import write_kif, write_kifu
from kifumill_core.formats.text.kifu import Claim, Fault, Kifu, replay
from kifumill_core.formats.text.kifu_import import from_kifu, mover_scores
from kifumill_core.formats.text.transcript import without_number
from kifumill_core.formats.text.usi_lines import format_usi_line
from kifumill_core.records.game import Game, unsearched_game
from kifumill_core.shogi.notation import START_SFEN
from kifumill_core.shogi.sfen import parse_sfen

_WRITERS = {".csa": write_csa, ".kif": write_kif, ".kifu": write_kifu}
WRITTEN_TEXTS = (*_WRITERS, ".sfen")
_NO_ID = "convert"  # a record names its game by the id, and only a run gives games theirs


def kifu_plies(
    kifu: Kifu, kind: Kind, codec: Codec, scale: float, factor: float
) -> Iterator[Plies | Fault]:
    """The record's faults, and then its positions. A record with no moves is one position.

    Scores are multiplied by `factor`, and chances become scores at `scale`.
    """
    if not kifu.moves:
        no_move, no_score = np.zeros(1, np.uint16), np.full(1, np.nan, np.float32)
        yield replay(kifu)[1] or _plies(kifu, kind, codec, no_move, no_score, NO_WINNER)
        return
    for found in from_kifu(kifu):
        if isinstance(found, Fault):
            yield found
            continue
        values, _, offsets, codes, weights = found.targets
        scores = rescaled(mover_scores(kifu)[: len(values)], factor)
        if chances := [ply for ply in kifu.values if ply < len(values)]:
            scores[chances] = to_scores(values[chances], scale)
        scores[np.isnan(values)] = np.nan
        plies = _plies(kifu, kind, codec, found.move_codes, scores, _result_byte(found, kifu.claim))
        candidates = np.diff(offsets).astype(np.uint16)
        yield plies._replace(candidates=candidates, visits=np.column_stack([codes, weights]))


def _plies(
    kifu: Kifu,
    kind: Kind,
    codec: Codec,
    moves: NDArray[np.uint16],
    scores: NDArray[np.float32],
    result: int,
) -> Plies:
    start, index = parse_sfen(kifu.start_sfen), np.arange(len(moves))
    is_numbered = kind.has_numbers or without_number(kifu.start_sfen) == without_number(START_SFEN)
    return Plies(
        encode_positions(codec, start, moves),
        *(moves, scores, np.full(len(moves), result, np.uint8), np.zeros(len(moves), np.uint8)),
        *(start.move_number + index, np.full(len(moves), is_numbered), index == 0),
        *played_visits(moves),
    )


def _result_byte(game: ImportedGame, claim: Claim) -> int:
    ending, winner, has_result = game.result
    if not has_result:
        return NO_WINNER
    has_cause = winner or ending != "unknown" or claim == "repetition"
    return hcpe3.result_byte(game.game()) if has_cause else 0


def text_records(plies: Plies, extension: str, name: str, counts: Counter[str]) -> Iterator[bytes]:
    """A record for each game. The positions are HCPs, and `name` stands for both players.

    Whatever a record cannot say of its game is entered in `counts`, by the keys of `LOSSES`.
    """
    firsts = np.flatnonzero(plies.begins_game)
    numbers = np.maximum(plies.numbers[firsts], 1).tolist()
    sfens = decode_sfens(HCP, plies.positions[firsts], numbers)
    spans = pairwise([*firsts.tolist(), len(plies.moves)])
    for sfen, (first, end) in zip(sfens, spans, strict=True):
        moves = [code for code in plies.moves[first:end].tolist() if code]
        if extension not in _WRITERS:
            yield f"{format_usi_line(sfen, moves)}\n".encode()
            continue
        result, start = int(plies.results[first]), parse_sfen(sfen)
        game = _game(sfen, moves, result, name)
        counts["past_the_end"] += len(moves) - len(game)
        says_result = csa_ending(game, start) if extension == ".csa" else game.has_result
        if result != NO_WINNER and not says_result:
            counts["results"] += end - first
        yield _WRITERS[extension](game, start, scores=plies.scores[first:end][: len(game)])


def _game(sfen: str, moves: list[int], result: int, name: str) -> Game:
    """The moves are legal. The rules tell how the game ended, where the result byte does not."""
    claims: tuple[Claim, ...] = (*CLAIMS, "none")
    claim = "move_limit" if result == hcpe3.MOVE_LIMIT else claims[result & WINNER_BITS]
    for found in from_kifu(Kifu(0, sfen, moves, [0] * len(moves), claim=claim)):
        if isinstance(found, ImportedGame):
            game = found.game(_NO_ID, name)
            is_repetition = result == hcpe3.REPETITION and game.winner is None
            return replace(game, ending="repetition") if is_repetition else game
    return replace(unsearched_game(_NO_ID, sfen, []), worker=name)
