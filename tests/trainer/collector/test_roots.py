"""Start positions between a trainer and its workers, with no socket and no clock."""

import random
import shutil
from dataclasses import replace

import pytest

from generator.delivery.root_feed import RootFeed
from generator.delivery.transfers import RetryTimer
from generator.selfplay.provenance import settings_text
from kifumill_core.config import Config
from kifumill_core.config.play import SelfPlaySettings
from kifumill_core.formats.books import indexing
from kifumill_core.formats.books.openings import OpeningBook, book_of
from kifumill_core.records.game import unsearched_game
from kifumill_core.run.folder import RunFolder
from kifumill_core.shogi.notation import move_from_usi
from kifumill_core.store.reader import read_games
from kifumill_core.store.root_ledger import RootLedger
from kifumill_core.store.writer import GameWriter
from kifumill_core.transport import wire
from tests.books import MATED, SFENS, db_lines, write_book
from tests.delivery import SAMPLES, full_disk
from trainer.collector import roots
from trainer.collector.roots import RootHandout, assign

ROOTS = SFENS[:60]


@pytest.fixture
def run(tmp_path):
    return RunFolder.create(tmp_path / "run")


@pytest.fixture
def book(tmp_path, monkeypatch):
    monkeypatch.setattr(indexing, "CHECKED_WHOLE", 10)
    return OpeningBook(write_book(tmp_path / "x.sfen", [*ROOTS[:7], MATED, *ROOTS[7:]]))


def new_feed(book, spool="a", once=True):
    return RootFeed("run", spool, book.id, once, 2, RetryTimer(1, random.Random(0)))


def exchange(feed, handout):
    (reply,) = handout.answer([feed.due(0, lambda: True)])
    feed.receive(wire.decode_reply(wire.encode(reply)))


class SimulatedWorker:
    """Its spool, which outlives a kill, is `saved` and `outbox`."""

    def __init__(self, name, book):
        self.name, self.book, self.saved, self.outbox = name, book, [], []
        self.start()

    def start(self):
        self.feed, self.playing = new_feed(self.book, self.name), list(self.saved)
        self.feed.keep_only(self.saved)

    def act(self, rng):
        if len(self.playing) < 3 and self.feed.is_ready and (root := self.feed.take(0)):
            settings = settings_text(Config().search, Config().selfplay, 0, root.mark)
            game = unsearched_game(rng.randbytes(16).hex(), root.opening.sfen, [])
            self.playing.append(replace(game, settings=settings))
        if self.playing and rng.random() < 0.4:
            self.outbox.append(game := self.playing.pop(rng.randrange(len(self.playing))))
            self.saved = [each for each in self.saved if each is not game]
        if rng.random() < 0.2:
            self.saved = list(self.playing)

    @property
    def is_done(self):
        return self.feed.is_exhausted and not (self.playing or self.outbox)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_each_root_gives_one_game_through_loss_repeats_and_kills(run, book, seed):
    rng, writer, handout = random.Random(seed), GameWriter(run), RootHandout(run, book, once=True)
    workers = [SimulatedWorker(name, book) for name in "abc"]
    for now in range(5000):
        worker = rng.choice(workers)
        worker.act(rng)
        if worker.outbox and rng.random() < 0.4:
            writer.append([worker.outbox.pop(0)])
        request = worker.feed.due(now, lambda worker=worker: not worker.outbox)
        for reply in handout.answer([request] * rng.choice((0, 1, 1, 2)) if request else []):
            if rng.random() < 0.7:
                worker.feed.receive(reply)
        if rng.random() < 0.04:
            worker.start()
        if rng.random() < 0.04:
            handout._ledger.close()  # as a kill does, with nothing saved
            handout = RootHandout(run, book, once=True)
        if all(each.is_done for each in workers):
            break
    assert sorted(game.start_sfen for game in read_games(run)) == sorted(ROOTS)


def test_a_worker_gets_what_it_needs_and_gives_back_what_it_did_not_begin(run, book):
    handout, first, second = RootHandout(run, book, once=True), new_feed(book), new_feed(book, "b")
    exchange(first, handout)
    assert first.due(0, lambda: True) is None
    assert [first.take(0).opening.sfen for _ in range(4)] == ROOTS[:4]
    assert first.take(0) is None and first.has_refused
    first.keep_only([], closing=True)
    assert first.due(0, lambda: False) is None, "its undelivered games may have used them"
    exchange(first, handout)
    exchange(second, handout)
    assert first.is_settled and second.take(0).opening.sfen == ROOTS[0]


def test_no_root_leaves_the_trainer_before_its_lease_is_on_disk(run, book, monkeypatch, caplog):
    handout, request = RootHandout(run, book, once=True), new_feed(book).due(0, lambda: True)
    with full_disk(monkeypatch):
        assert handout.answer([request]) == [None]
    assert "handing out start positions is paused: No space" in caplog.text
    assert [number for number, _ in handout.answer([request])[0].roots] == [0, 1, 2, 3]


def test_random_roots_are_used_again_while_the_trainer_is_away(run, book):
    exchange(feed := new_feed(book, once=False), RootHandout(run, book, once=False))
    taken = [feed.take(chance / 20) for chance in range(20)]
    assert {root.opening for root in taken[4:]} == {root.opening for root in taken[:4]}
    assert all(root.mark is None and root.opening.sfen in ROOTS for root in taken)


def test_only_a_small_book_that_is_drawn_at_random_is_sent_whole(book, monkeypatch):
    assert [opening.sfen for opening in assign(Config(), book).openings] == ROOTS
    once = assign(Config(selfplay=SelfPlaySettings(opening_order="once")), book)
    monkeypatch.setattr(roots, "SENT_WHOLE", 50)
    for assignment in (once, assign(Config(), book)):
        assert (assignment.openings, assignment.book) == ((), book.id)


def test_the_samples_of_format_1_open_whole(run):
    shutil.copytree(SAMPLES / "openings-1", run.path / "openings")
    ledger = RootLedger(run, "0123456789abcdef", (0, 20))
    assert (ledger.unused, ledger.leased(), ledger.take(5)) == (14, 3, [(5, 6), (10, 14)])


def test_workers_get_the_likely_lines_of_even_a_small_book(run, tmp_path):
    entries = {"startpos": ["7g7f none 0 1 5", "1g1f none 0 1 0"], "startpos moves 7g7f": ["3c3d"]}
    path = write_book(tmp_path / "x.db", db_lines(entries))
    selfplay = SelfPlaySettings(openings=str(path), opening_order="likely")
    book = book_of(selfplay)
    assert assign(Config(selfplay=selfplay), book).book == book.id
    exchange(feed := new_feed(book, once=False), RootHandout(run, book, once=False))
    lines = {feed.take(0).opening.moves for _ in range(4)}
    assert lines == {(move_from_usi("7g7f"), move_from_usi("3c3d"))}
