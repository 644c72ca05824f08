"""`make chaos`: kill and stop every kind of process at random, then account for every game.

The cast is `kifumill run` (launcher, collector, learner, rater and a worker) and two more workers:
one finds the trainer through the run folder, and one goes through a link that is cut and restored.
The seed fixes who gets which signal, in what order and after what pause. It passes if

- the games ever spooled are exactly the games stored, each once, and the run verifies;
- each orderly stop of those two saved every game in progress, to go on from where it stood;
- no child outlived its launcher.
"""

import argparse
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import psutil
from chaos_link import Link
from harness import TINY, Command, free_port, has_ended, status_of, wait_for

from generator.spool import Spool, spooled_ids
from kifumill_core.config.loading import load_config
from kifumill_core.game import Game
from kifumill_core.run_folder import RunFolder
from kifumill_core.store.reader import read_games

CONFIG = load_config(TINY)
SETTINGS = (TINY, "--set", "delivery.keep_delivered=true")
VICTIMS = ("launcher", "learner", "rater", "worker 0", *["collector"] * 2, *["near", "far"] * 2)
"""Dealt like a deck of cards, so that even a short run hits every one."""
STOPS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)


class Cast:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self.folder, self.run, self._stack = folder, folder / "run", stack
        self._port = free_port()
        self.link = stack.enter_context(Link(self._port))
        self.commands: dict[str, Command] = {}
        self.saved: list[Game] = []
        """What orderly stops left in progress."""
        self.problems: list[str] = []
        self._struck: dict[str, float] = {}
        self._former_children: list[psutil.Process] = []
        for name in ("launcher", "near", "far"):
            self.start(name)

    def start(self, name: str) -> None:
        arguments = {
            "launcher": ("run", "--dir", self.run, "--bind", f"tcp://127.0.0.1:{self._port}"),
            "near": ("worker", "--connect", self.run, "--spool", self.folder / "near"),
            "far": ("worker", "--connect", self.link.address, "--spool", self.folder / "far"),
        }[name]
        command = Command(self.folder / f"{name}.log", *arguments, *SETTINGS)
        self.commands[name] = self._stack.enter_context(command)

    def await_work(self, name: str) -> None:
        launcher = self.commands["launcher"]
        if name in ("near", "far"):
            self.commands[name].until_it_says("playing with model")
            return

        def is_at_work() -> bool:
            status = status_of(self.run, max(launcher.started, self._struck.get(name, 0)))
            if name == "rater":
                rater = launcher.children().get(name)
                return rater is not None and rater.num_threads() > 2  # one awaits signals
            if name == "learner":
                return bool(status.learner and status.learner.state not in ("loading", "stopped"))
            if name == "worker 0":
                own = [each.report for each in status.workers if "/spool-" in each.name]
                return any(report in status.playing for report in own)
            return status.address is not None

        launcher.until(is_at_work, f"{name} to be at work")

    def strike(self, name: str, number: int) -> None:
        if name in self.commands:
            self.end(name, number)
            self.start(name)
            return
        launcher = self.commands["launcher"]
        child = launcher.until(lambda: launcher.children().get(name), f"{name} to be restarted")
        child.send_signal(number)
        wait_for(lambda: has_ended(child), f"{name} to end")
        self._struck[name] = time.time()

    def end(self, name: str, number: int) -> None:
        command = self.commands[name]
        was_playing = name != "launcher" and "playing with model" in command.output
        self._former_children += command.children().values()
        status = command.stop(number)
        if status not in (0, -number) or "Traceback" in command.output:
            self.problems.append(f"{name} ended with status {status}: {command.output[-1000:]}")
        if was_playing and number != signal.SIGKILL:
            saved = self.unfinished(name)
            self.saved += saved
            if len(saved) < CONFIG.worker.games:
                self.problems.append(f"{name} saved {len(saved)} of its games in progress")

    def unfinished(self, name: str) -> list[Game]:
        with Spool(self.folder / name, RunFolder.open(self.run).id, CONFIG.delivery) as spool:
            return spool.load_unfinished()

    def cut_link(self) -> None:
        """Until the worker has noticed, and has spooled games that it could not send."""
        self.await_work("far")
        far, outbox = self.commands["far"], self.folder / "far" / "outbox"
        self.link.is_cut = True
        far.until_it_says("no answer from a trainer", far.output.count("no answer from a") + 1)
        far.until(lambda: any(outbox.glob("*/*.kmb")), "games to wait in the spool")
        self.link.is_cut = False
        far.until(lambda: not any(outbox.glob("*/*.kmb")), "the same worker to deliver them")

    def finish(self) -> None:
        """Stop everything in good order, until no spool holds an undelivered game."""
        for name in ("near", "far", "launcher"):
            spool = self.run / "spools" if name == "launcher" else self.folder / name
            for _ in range(5):
                self.await_work("collector")
                self.await_work("worker 0" if name == "launcher" else name)
                self.end(name, signal.SIGTERM)
                if not any(spool.glob("**/outbox/*/*.kmb")):
                    break
                self.start(name)
        if orphans := [child.pid for child in self._former_children if not has_ended(child)]:
            self.problems.append(f"processes {orphans} outlived their launcher")


def faults(count: int, chance: random.Random) -> Iterator[tuple[str, int]]:
    deck: list[str] = []
    for _ in range(count):
        deck = deck or chance.sample(VICTIMS, len(VICTIMS))
        yield deck.pop(), signal.SIGKILL if chance.random() < 0.6 else chance.choice(STOPS)


def torment(cast: Cast, count: int, seed: int) -> Counter[str]:
    chance, tally = random.Random(seed), Counter[str]()
    cast.await_work("near")
    for index, (victim, number) in enumerate(faults(count, chance)):
        if index % 100 == min(count, 100) // 2:
            cast.cut_link()
            tally["link cuts"] += 1
        # Some are hit in start-up too, though not by INT: Python's own handler is then in place.
        if chance.random() < 0.8 or number == signal.SIGINT:
            cast.await_work(victim)
        time.sleep(chance.uniform(0, 0.5))
        cast.strike(victim, number)
        tally.update([victim, signal.Signals(number).name])
        if (index + 1) % 20 == 0:
            print(f"{index + 1} faults: {status_of(cast.run).headline()}", flush=True)
    return tally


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--faults", type=int, default=200, help="kills and stops (default 200)")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    folder, start = Path(tempfile.mkdtemp(prefix="kifumill-chaos-")), time.monotonic()
    print(f"seed {options.seed}, in {folder}, which is kept if anything is wrong", flush=True)
    with ExitStack() as stack:
        cast = Cast(folder, stack)
        tally = torment(cast, options.faults, options.seed)
        cast.finish()
        verify = stack.enter_context(Command(folder / "verify.log", "verify", cast.run))
        if verify.wait() != 0:
            cast.problems.append(verify.output)
    spools = (folder / "near", folder / "far", cast.run / "spools")
    spooled = [each for spool in spools for each in spooled_ids(spool)]
    stored, left = list(read_games(cast.run)), cast.unfinished("near") + cast.unfinished("far")
    problems = cast.problems + audit(spooled, stored, cast.saved, left)
    print(", ".join(f"{name}: {count}" for name, count in sorted(tally.items())))
    print(
        f"{len(spooled):,} games spooled, {len(stored):,} stored, {len(cast.saved):,} saved by "
        f"orderly stops, {cast.link.swallowed_bytes:,} bytes lost on the link, "
        f"model {status_of(cast.run).generation}, {time.monotonic() - start:.0f} s"
    )
    print("\n".join(f"FAILED: {problem}" for problem in problems) or "passed")
    if not problems:
        shutil.rmtree(folder)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
