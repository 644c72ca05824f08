"""The processes of the chaos run, and what can be done to them."""

import os
import random
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from generator.delivery.spool import Spool
from kifumill_core.config.loading import load_config
from kifumill_core.records.game import Game
from kifumill_core.run.folder import RunFolder
from scripts.checks.chaos.disks import filled, mounted
from scripts.checks.chaos.link import Link
from scripts.checks.harness import TINY, Command, free_port, has_ended, status_of, wait_for

CONFIG = load_config(TINY)
SETTINGS = (TINY, "--set", "delivery.keep_delivered=true", "--set", "selfplay.max_plies=12")
PROCESSES = ("launcher", "collector", "learner", "rater", "worker 0", "near", "far")


class Cast:
    def __init__(self, folder: Path, stack: ExitStack, chance: random.Random, ranks: int) -> None:
        self._ranks = ranks
        self.folder, self._stack, self._chance = folder, stack, chance
        self.run, self.spools = folder / "trainer" / "run", folder / "workers"
        self.displaced: list[Path] = []
        """Spools that a restore has taken out of the run."""
        self._backup = folder / "backup"
        self._suspensions: list[threading.Timer] = []
        self._port = free_port()
        self.link = stack.enter_context(Link(self._port, chance.getrandbits(32)))
        self.commands: dict[str, Command] = {}
        self.saved: list[Game] = []
        """What orderly stops left in progress."""
        self.problems: list[str] = []
        self._struck: dict[str, float] = {}
        self._former_children: list[psutil.Process] = []
        for name in ("launcher", "near", "far"):
            self.start(name)
        stack.callback((done := threading.Event()).set)
        threading.Thread(target=self._slow_the_players, args=[done], daemon=True).start()

    def start(self, name: str) -> None:
        arguments = {
            "launcher": ("run", "--dir", self.run, "--bind", f"tcp://127.0.0.1:{self._port}"),
            "near": ("worker", "--connect", self.run, "--spool", self.spools / "near"),
            "far": ("worker", "--connect", self.link.address, "--spool", self.spools / "far"),
        }[name]
        if name == "launcher" and self._ranks > 1:
            settings = "backend=torch", f"gpus={[-1] * self._ranks}", "rank_silence_seconds=4"
            arguments += tuple(f"--set=learner.{setting}" for setting in settings)
        own = {"TMPDIR": str(self.folder), "XDG_STATE_HOME": str(self.folder / "state")}
        command = Command(self.folder / f"{name}.log", *arguments, *SETTINGS, **own)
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
        child = self._process(name)
        child.send_signal(number)
        wait_for(lambda: has_ended(child), f"{name} to end")
        self._struck[name] = time.time()

    def end(self, name: str, number: int) -> None:
        command = self.commands[name]
        if name == "launcher":  # a suspended orphan would get HUP, and is not what we test
            self._await_suspended()
        was_playing = name != "launcher" and "playing with model" in command.output
        self._former_children += command.children().values()
        self._former_children += self._rank_processes() if name == "launcher" else []
        status = command.stop(number)
        if status not in (0, -number) or "Traceback" in command.output:
            self.problems.append(f"{name} ended with status {status}: {command.output[-1000:]}")
        if was_playing and number != signal.SIGKILL:
            saved = self.unfinished(name)
            self.saved += saved
            if len(saved) < CONFIG.worker.games:
                self.problems.append(f"{name} saved {len(saved)} of its games in progress")

    def unfinished(self, name: str) -> list[Game]:
        with Spool(self.spools / name, RunFolder.open(self.run).id, CONFIG.delivery) as spool:
            return spool.load_unfinished()

    def cut_link(self) -> None:
        """Until the worker has noticed, and has spooled games that it could not send."""
        self._await_suspended()
        self.await_work("far")
        far, outbox = self.commands["far"], self.spools / "far" / "outbox"
        self.link.is_cut = True
        far.until_it_says("no answer from a trainer", far.output.count("no answer from a") + 1)
        far.until(lambda: any(outbox.glob("*/*.kmb")), "games to wait in the spool")
        self.link.is_cut = False
        far.until(lambda: not any(outbox.glob("*/*.kmb")), "the same worker to deliver them")

    def damage(self) -> None:
        """The bits are flipped as packets come, while other faults go on."""
        self.link.to_damage += [b"Ack", b"Deliver"]

    def suspend(self) -> None:
        """Other faults go on meanwhile."""
        process = self._process(self._chance.choice(PROCESSES))
        process.suspend()

        def resume() -> None:
            with suppress(psutil.NoSuchProcess):
                process.resume()

        self._suspensions.append(threading.Timer(self._chance.uniform(0.5, 4.5), resume))
        self._suspensions[-1].start()

    def hide_spool(self) -> None:
        """Half the time with a backlog, in a new worker, which has no copy of that in memory."""
        name = self._chance.choice(("near", "far"))
        self.await_work(name)
        self._await_suspended()
        with ExitStack() as stack:
            if name == "near":
                (collector := self._process("collector")).suspend()
                stack.callback(collector.resume)
                outbox = self.spools / name / "outbox"
                self.commands[name].until(lambda: any(outbox.glob("*/*.kmb")), "a backlog")
                self.strike(name, signal.SIGKILL)
                self.commands[name].until_it_says("spools to")
            symptom = "cannot read the spool" if name == "near" else "play is paused"
            with self._until_noticed(name, symptom, mounted(self.spools / name, 1)):
                stack.close()

    def fill_disk(self) -> None:
        name, folder = self._chance.choice((("launcher", self.run.parent), ("near", self.spools)))
        self._await_suspended()
        for each in ("collector", "worker 0", "near", "far"):
            self.await_work(each)
        with self._until_noticed(name, "No space left", filled(folder)):
            pass

    def back_up(self) -> None:
        """While the run is at work, so `cp` may well miss files that it has listed."""
        shutil.rmtree(self._backup, ignore_errors=True)
        subprocess.run(["cp", "-a", self.run, self._backup], capture_output=True, check=False)

    def restore(self) -> None:
        """As the manual says, or else whole and under every process. The two workers play on."""
        self._await_suspended()
        for each in ("collector", "worker 0", "learner"):
            self.await_work(each)
        old, new = self.run.with_name("old"), self.run.with_name("new")
        shutil.copytree(self._backup, new)
        if by_the_manual := self._chance.random() < 0.5:
            self.end("launcher", signal.SIGTERM)
            shutil.rmtree(new / "spools")
            (self.run / "spools").rename(new / "spools")
        said = self.commands["launcher"].output
        self.run.rename(old)
        new.rename(self.run)
        if not by_the_manual:
            for text in ("is in use again", "going on with the shards"):
                self.commands["launcher"].until_it_says(text, said.count(text) + 1)
            self.end("launcher", signal.SIGTERM)
            self.displaced.append(self.folder / f"displaced-{len(self.displaced)}")
            shutil.move(old / "spools", self.displaced[-1])
        shutil.rmtree(old)
        self.start("launcher")

    def await_audits(self) -> None:
        """Long enough for each worker to be in touch again, when it tells what was acknowledged."""
        self._await_suspended()
        self.link.to_damage.clear()
        time.sleep(CONFIG.delivery.silence_seconds + 2)

    def await_a_model(self) -> None:
        """A learner that hangs publishes nothing more."""
        run = RunFolder.open(self.run)
        newest = max(run.generations())
        self.commands["launcher"].until(lambda: max(run.generations()) > newest, "one more model")

    def finish(self) -> None:
        """Stop everything in good order, until no spool holds an undelivered game."""
        for name in ("near", "far", "launcher"):
            spool = self.run / "spools" if name == "launcher" else self.spools / name
            for _ in range(5):
                self.await_work("collector")
                self.await_work("worker 0" if name == "launcher" else name)
                self.end(name, signal.SIGTERM)
                if not any(spool.glob("**/outbox/*/*.kmb")):
                    break
                self.start(name)
        if orphans := [child.pid for child in self._former_children if not has_ended(child)]:
            self.problems.append(f"processes {orphans} outlived their launcher")

    def _process(self, name: str) -> psutil.Process:
        if name in self.commands:
            return psutil.Process(self.commands[name].process.pid)
        launcher = self.commands["launcher"]
        if name == "learner" and self._ranks > 1 and self._chance.random() < 0.75:
            return self._chance.choice(launcher.until(self._rank_processes, "the ranks to start"))
        return launcher.until(lambda: launcher.children().get(name), f"{name} to be restarted")

    def _rank_processes(self) -> list[psutil.Process]:
        with suppress(psutil.Error, KeyError):
            learner = self.commands["launcher"].children()["learner"]
            return [
                each for each in learner.children() if "kifumill.launch.child" in each.cmdline()
            ]
        return []

    def _slow_the_players(self, done: threading.Event) -> None:
        """Workers play flat out, and on a small machine would hold up every restart."""
        while not done.wait(0.5):
            for name, command in list(self.commands.items()):
                with suppress(psutil.Error, OSError):
                    player = psutil.Process(command.process.pid)
                    if name == "launcher":
                        player = command.children().get("worker 0")
                    said = command.output.rpartition("worker 0 ")[2]  # since it last ended
                    if player and "playing with" in said:
                        for thread in player.threads():
                            os.setpriority(os.PRIO_PROCESS, thread.id, 14)

    def _await_suspended(self) -> None:
        while self._suspensions:
            self._suspensions.pop().join()

    @contextmanager
    def _until_noticed(
        self, name: str, symptom: str, fault: AbstractContextManager[None]
    ) -> Iterator[None]:
        command = self.commands[name]
        command.until(lambda: not _is_paused(command.output), "play to go on")
        before = command.output.count(symptom)
        with fault:
            yield
            command.until_it_says(symptom, before + 1)
            time.sleep(self._chance.uniform(0, 1))


def _is_paused(output: str) -> bool:
    return output.rfind("play is paused") > output.rfind("play goes on\n")
