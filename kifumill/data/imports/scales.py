"""The scale at which an import reads a file, and mending that of a file which the run has.

The user's scale comes first, then one that the user gave for the same file earlier, then the mark
of a relabelled file, then the scale of an earlier import, and last the format's custom.
"""

import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from kifumill.data.imports.reading import Rereading
from kifumill.data.imports.report import ImportReport
from kifumill_core.formats.imported import Skip
from kifumill_core.formats.scores import SCALE
from kifumill_core.records.game import Game
from kifumill_core.records.game_batch import MAX_GAMES, decode_game_batch
from kifumill_core.records.values import to_logits
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.rescaling import FileScale
from kifumill_core.store.sources import SourceLog, source_id
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import is_locked

_CLEAR_LOGIT = 12  # beyond this, a value has too few digits left to tell a scale by

log = logging.getLogger(__name__)


class Offer(NamedTuple):
    """The scales that this command knows for a file."""

    given: float | None
    marked: float | None
    default: float


class ScaleKeeper:
    """Enters what it does in `report`. Mended scales take effect at `SourceLog.save_scales`."""

    def __init__(self, run: RunFolder, sources: SourceLog, report: ImportReport) -> None:
        self._run, self._sources, self._report = run, sources, report

    def settle(
        self, file: Rereading, key: str, earlier: Sequence[str], offer: Offer
    ) -> tuple[FileScale, bool]:
        """The scale for a file's new games, and whether its stored ones were mended to agree.

        `earlier` are the keys under which the run has the file or its beginnings, shortest first.
        """
        source = source_id(key)
        owners = [self._sources.owner_of(source_id(each)) for each in earlier]
        # An earlier release's scale is slow to find, so it is looked for only if it may matter.
        matters = offer != (None, None, SCALE) or not self._sources.has_whole(source)
        known = {
            each: scale
            for each in dict.fromkeys([*owners, source])
            if (scale := self._scale_of(each, file, look=matters and each in owners))
        }
        unreached = (each for each in owners if each not in known)
        if offer.given and not all(map(self._sources.has_games_of, unreached)):
            log.warning(
                "%s: no scale is mended for games that retention has deleted, or that an earlier "
                "kifumill merged in from another run",
                file.label,
            )
        last, mended = next(reversed(known.values()), None), False
        if offer.given or not last or (offer.marked and not last.given):
            right, given = offer.given or offer.marked or offer.default, bool(offer.given)
            mended = self._mend(file, known, right, given)
        else:
            right, given = last.right, last.given
            self._report.kept_scales += not given and not _same(right, offer.default)
        return self._sources.scale_of(source) or FileScale(right, right, given), mended

    def _scale_of(self, source: bytes, file: Rereading, look: bool) -> FileScale | None:
        """The scale that the run has noted. With `look`, a missing one is worked out from games."""
        if (scale := self._sources.scale_of(source)) or not look:
            return scale
        if not self._sources.has_games_of(source) or "scores" not in file.value_kinds():
            return None
        stored = _stored_scale(self._sources.batches_of(source), file.games)
        if stored is None:
            return None
        self._sources.set_scale(source, scale := FileScale(stored, stored, False))
        return scale

    def _mend(
        self, file: Rereading, known: dict[bytes, FileScale], right: float, given: bool
    ) -> bool:
        wrong = {each: scale for each, scale in known.items() if not _same(scale.right, right)}
        for source, scale in known.items():
            if given and not scale.given and source not in wrong:
                self._sources.set_scale(source, FileScale(scale.stored, scale.right, True))
        if not wrong or "scores" not in (kinds := file.value_kinds()):
            return False
        if "chances" in kinds:
            raise KifumillError(
                f"{file.label} holds both scores and chances to win, which the run no longer tells "
                "apart: import it into a new run to change its scale"
            )
        if is_locked(self._run.path / "learner.lock"):
            raise KifumillError(
                f"a learner holds the values of {file.label} at the old scale: stop it, and import "
                "the file again"
            )
        for source, scale in wrong.items():
            exact = scale.stored if _same(scale.stored, right) else right
            self._sources.set_scale(source, FileScale(scale.stored, exact, given))
        self._report.mended_files += 1
        return True


def _same(one: float, other: float) -> bool:
    """Whether two scales differ only by rounding, as 756.09 and 756.1 do."""
    return math.isclose(one, other, rel_tol=1e-4, abs_tol=0.005)


def _stored_scale(
    batches: Iterable[tuple[int, bytes]], read: Callable[[float, Skip], Iterator[Game]]
) -> float | None:
    """The scale that turned a file's scores into the values of its stored batches.

    Each batch comes with the number of its last record. None if no value tells.
    """
    for last_record, batch in batches:
        games = decode_game_batch(batch)
        if not _is_clear(_logits(games)).any():
            continue
        waiting: dict[object, deque[Game]] = defaultdict(deque)
        for game in games:
            waiting[game.start_sfen, game.move_codes.tobytes()].append(game)
        pairs = []
        for game in islice(read(SCALE, Skip(max(0, last_record - len(games)))), 2 * MAX_GAMES):
            if twins := waiting.get((game.start_sfen, game.move_codes.tobytes())):
                pairs.append((twins.popleft(), game))
            if len(pairs) == len(games):
                break
        stored, fresh = (_logits([pair[side] for pair in pairs]) for side in (0, 1))
        if (clear := _is_clear(stored) & _is_clear(fresh) & (stored * fresh > 0)).any():
            scale = float(np.median(SCALE * fresh[clear] / stored[clear]))
            return SCALE if _same(scale, SCALE) else round(scale, 1)
    return None


def _logits(games: Sequence[Game]) -> np.ndarray:
    values = [np.zeros(0, np.float32), *(game.search_values for game in games)]
    return np.nan_to_num(to_logits(np.concatenate(values)), nan=0, posinf=0, neginf=0)


def _is_clear(logits: np.ndarray) -> np.ndarray:
    return (logits != 0) & (np.abs(logits) < _CLEAR_LOGIT)
