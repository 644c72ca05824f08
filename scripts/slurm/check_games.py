"""The last step of test.sh: what a run that was requeued must hold."""

import argparse
import re
import sys
from pathlib import Path

import kifumill

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path)
parser.add_argument("--worker-starts", type=int, default=2)
parser.add_argument("--killed", type=int, default=0, help="most starts that ended with their node")
parser.add_argument("--count-from", metavar="NODE", help="only print how many games came from it")
options = parser.parse_args()

games = list(kifumill.read_games(options.run))
if options.count_from:
    print(sum(game.worker.startswith(f"{options.count_from}/") for game in games))
    sys.exit()

logs = "".join(path.read_text() for path in options.run.glob("spools/*/worker.log"))
saved = [int(count) for count in re.findall(r"saved (\d+) unfinished", logs)]
resumed = [int(count) for count in re.findall(r"playing on (\d+) unfinished", logs)]
workers = {game.worker for game in games}
print(f"{len(games)} games from {sorted(workers)}; saved {saved}, played on {resumed}")

checks = {
    "no game is stored twice": len({game.id for game in games}) == len(games),
    "both nodes' games are stored": {name.split("/")[0] for name in workers} == {"node1", "node2"},
    "no game was left in a spool": not any(options.run.glob("spools/*/outbox/*/*.kmb")),
    "every worker that was stopped drained first": (
        len(saved) >= options.worker_starts - options.killed and all(saved)
    ),
    "every requeued worker played saved games on": len(resumed) == options.worker_starts - 2,
    "a learned model was used": any(game.models.max() > 0 for game in games),
}
if failed := [claim for claim, holds in checks.items() if not holds]:
    sys.exit("not true: " + "; ".join(failed))
