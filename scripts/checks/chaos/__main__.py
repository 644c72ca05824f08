"""`make chaos`: harm every kind of process and folder at random, then account for every game.

The cast is `kifumill run` (launcher, collector, learner, rater and a worker) and two more workers:
one finds the trainer through the run folder, and one goes through a link that is cut and damaged.
The seed fixes which fault comes when. It passes if

- each batch that a restore took from the run is still on disk, and counted as missing;
- with those sent again, the games ever spooled are exactly the games stored, each once;
- the run verifies, and no batch was rejected;
- each orderly stop of those two saved every game in progress, to go on from where it stood;
- the learner still publishes at the end, and every model that the run holds is sound;
- no child outlived its launcher.

With `--ranks 2` the learner is a team on the CPU, and most of its faults hit one of the ranks.
"""

import argparse
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from kifumill_core.network.onnx.intake import check_model
from kifumill_core.records.game import Game
from kifumill_core.records.game_batch import decode_game_batch
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.log import read_ledger
from kifumill_core.store.reader import read_games
from kifumill_core.system.errors import KifumillError
from kifumill_core.transport.wire import GameBatchId
from scripts.checks.chaos.cast import Cast
from scripts.checks.chaos.disks import disk, enter_private_mounts
from scripts.checks.harness import Command, status_of

VICTIMS = ("launcher", "learner", "rater", "worker 0", *["collector"] * 2, *["near", "far"] * 2)
MISHAPS = {
    "damaged packets": (Cast.damage, 5),
    "SIGSTOP": (Cast.suspend, 6),
    "restores": (Cast.restore, 1),
    "hidden spools": (Cast.hide_spool, 2),
    "full disks": (Cast.fill_disk, 1),
}
NEED_MOUNTS = ("hidden spools", "full disks")
STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


def faults(count: int, chance: random.Random, has_mounts: bool) -> Iterator[tuple[str, int]]:
    """Dealt like a deck of cards, so that each 25 hold every kind. The signal is for a victim."""
    cards = [*VICTIMS, *(name for name, (_, copies) in MISHAPS.items() for _ in range(copies))]
    cards = [card for card in cards if has_mounts or card not in NEED_MOUNTS]
    deck: list[str] = []
    for _ in range(count):
        deck = deck or chance.sample(cards, len(cards))
        yield deck.pop(), signal.SIGKILL if chance.random() < 0.6 else chance.choice(STOPS)


def torment(cast: Cast, count: int, chance: random.Random, has_mounts: bool) -> Counter[str]:
    tally = Counter[str]()
    for name in ("near", "worker 0"):
        cast.await_work(name)
    for index, (card, number) in enumerate(faults(count, chance, has_mounts)):
        if index % 10 == 0:
            cast.back_up()
        if index % 100 == min(count, 100) // 2:
            cast.cut_link()
            tally["link cuts"] += 1
        if card in MISHAPS:
            MISHAPS[card][0](cast)
        else:
            # Some are hit in start-up too, though not by INT: Python's own handler is in place.
            if chance.random() < 0.8 or number == signal.SIGINT:
                cast.await_work(card)
            time.sleep(chance.uniform(0, 0.5))
            cast.strike(card, number)
            tally[signal.Signals(number).name] += 1
        tally[card] += 1
        if (index + 1) % 25 == 0:
            print(f"{index + 1} faults: {status_of(cast.run).headline()}", flush=True)
    return tally


def batch_files(folders: Iterable[Path]) -> dict[GameBatchId, Path]:
    """One file for each batch, of which a restore may have left several copies."""
    paths = (path for folder in folders for path in folder.rglob("*.kmb") if path.stem.isdigit())
    return {GameBatchId(bytes.fromhex(path.parent.name), int(path.stem)): path for path in paths}


def recover(cast: Cast) -> int:
    """Do as the manual says with the batches that the run reports as missing, and only those."""
    for name in ("near", "far", "worker 0", "collector"):
        cast.await_work(name)
    cast.await_audits()
    ledger = read_ledger(RunFolder.open(cast.run))
    missing = {
        batch: path
        for batch, path in batch_files(cast.displaced).items()
        if ledger.is_missing(batch.stream, batch.sequence)
    }
    cast.end("near", signal.SIGTERM)
    for batch, path in missing.items():
        (folder := cast.spools / "near" / "outbox" / batch.stream.hex()).mkdir(exist_ok=True)
        shutil.copy(path, folder)
    cast.start("near")
    cast.commands["near"].until(
        lambda: not read_ledger(RunFolder.open(cast.run)).missing_batches, "the missing batches"
    )
    return len(missing)


def audit(spooled: list[str], stored: list[Game], saved: list[Game], left: list[Game]) -> list[str]:
    """`saved` by orderly stops must go on in `stored`, or in those `left` unfinished at the end."""
    ids = [game.id for game in stored]
    later = {game.id: game.moves for game in [*left, *stored]}
    wrong = {
        "spooled but not stored": set(spooled) - set(ids),
        "stored but never spooled": set(ids) - set(spooled),
        "spooled twice": {each for each, count in Counter(spooled).items() if count > 1},
        "stored twice": {each for each, count in Counter(ids).items() if count > 1},
        "both stored and unfinished": set(ids) & {game.id for game in left},
        "saved but not played on": {
            game.id
            for game in saved
            if game.id not in later or later[game.id][: len(game)] != game.moves
        },
    }
    problems = [
        f"{len(games)} games {how}, such as {min(games)}" for how, games in wrong.items() if games
    ]
    return problems if stored else [*problems, "no game was stored"]


def unsound_models(run: RunFolder) -> Iterator[str]:
    for generation in run.generations():
        try:
            check_model(run.model(generation).read_bytes())
        except KifumillError as error:
            yield f"model {generation}: {error}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=200, help="how many (default 200)")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--ranks", type=int, default=1, help="of the learner; more need PyTorch")
    options = parser.parse_args()
    if not (has_mounts := enter_private_mounts()):
        print(
            f"this user may not mount a private tmpfs, so there are no {' or '.join(NEED_MOUNTS)}"
        )
    folder, start = Path(tempfile.mkdtemp(prefix="kifumill-chaos-")), time.monotonic()
    print(f"seed {options.seed}, in {folder}, which is kept if anything is wrong", flush=True)
    with ExitStack() as stack:
        for name in ("trainer", "workers"):
            (folder / name).mkdir()
            if has_mounts:
                stack.enter_context(disk(folder / name, 128 + options.faults))
        chance = random.Random(options.seed)
        cast = Cast(folder, stack, chance, options.ranks)
        tally = torment(cast, options.faults, chance, has_mounts)
        recovered = recover(cast)
        cast.await_a_model()
        cast.finish()
        cast.problems += unsound_models(RunFolder.open(cast.run))
        verify = stack.enter_context(Command(folder / "verify.log", "verify", cast.run))
        if verify.wait() != 0 or "warning" in verify.output:
            cast.problems.append(verify.output)
    batches = batch_files([cast.spools, cast.run / "spools", *cast.displaced])
    spooled = [
        game.id for path in batches.values() for game in decode_game_batch(path.read_bytes())
    ]
    stored, left = list(read_games(cast.run)), cast.unfinished("near") + cast.unfinished("far")
    problems = cast.problems + audit(spooled, stored, cast.saved, left)
    print(", ".join(f"{name}: {count}" for name, count in sorted(tally.items())))
    print(
        f"{len(spooled):,} games spooled, {len(stored):,} stored, {len(cast.saved):,} saved by "
        f"orderly stops, {recovered:,} batches reported missing and fetched from displaced spools, "
        f"{cast.link.swallowed_bytes:,} bytes lost and {cast.link.flipped_bits:,} bits flipped on "
        f"the link, model {status_of(cast.run).generation}, {time.monotonic() - start:.0f} s"
    )
    print("\n".join(f"FAILED: {problem}" for problem in problems) or "passed")
    if not problems:
        shutil.rmtree(folder)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
