"""A model as a player: the match client of the search."""

from generator.evaluators.interface import Evaluator
from generator.evaluators.lineup import Lineup
from generator.matches.referee import MatchGame, MoveQueue, Reply
from generator.search.driver import Group, drive_here
from generator.search.forest import Forest
from generator.search.settings import at_full_strength
from kifumill_core.config import Config


class ModelPlayer:
    """Searches all the games that wait for it together. It never resigns.

    `slots` is the referee's `at_once`. A game keeps its slot from move to move, so the search is
    told only of the moves since its last turn.
    """

    def __init__(self, evaluator: Evaluator, config: Config, slots: int) -> None:
        search, cache_bytes = at_full_strength(config.search), config.worker.cache_mb << 20
        self._forest = Forest(slots, search, config.selfplay.max_plies, cache_bytes)
        self._lineup, self.groups = Lineup(evaluator), [Group(0, slots)]
        self._known: dict[int, tuple[MatchGame, int]] = {}  # by slot: the game, and its root's ply
        self._searching = 0

    def play(self, queue: MoveQueue) -> None:
        self._queue = queue
        drive_here(self, self._lineup)

    def has_work(self) -> bool:
        while game := self._queue.take(wait=not self._searching):
            self._start(game)
        return not self._queue.closed.is_set()

    def _start(self, game: MatchGame) -> None:
        forest, slot, codes = self._forest, game.slot, game.position.move_codes
        known, plies = self._known.get(slot, (None, 0))
        if known is game:
            forest.advance(slot, codes[plies:])
        else:
            forest.set_root(slot, game.position.start_sfen, codes, forest.max_plies)
        forest.start(slot, game.seed)
        self._known[slot] = game, len(codes)
        self._searching += 1

    def step(self, group: Group, model: int, first_row: int) -> None:
        self._forest.step(group, model, first_row)
        for slot in self._forest.finished(group):
            result = self._forest.take_result(slot)
            game = self._known[slot][0]
            self._queue.replies.put(
                Reply(game, result.move, result.value, result.codes, result.policy)
            )
            self._searching -= 1
