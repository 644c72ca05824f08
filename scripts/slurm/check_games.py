"""The last step of test.sh: what a run that was requeued must hold."""

import argparse
import re
import sys
from pathlib import Path

import kifumill

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("run", type=Path)
parser.add_argument("--worker-starts", type=int, required=True)
options = parser.parse_args()

games = list(kifumill.read_games(options.run))
logs = "".join(path.read_text() for path in options.run.glob("spools/*/worker.log"))
saved = [int(count) for count in re.findall(r"saved (\d+) unfinished", logs)]
resumed = [int(count) for count in re.findall(r"playing on (\d+) unfinished", logs)]
workers = {game.worker for game in games}
print(f"{len(games)} games from {sorted(workers)}; saved {saved}, played on {resumed}")

checks = {
    "no game is stored twice": len({game.id for game in games}) == len(games),
    "both tasks' games are stored": len(workers) == 2,
    "every worker drained before it ended": len(saved) == options.worker_starts and all(saved),
    "every requeued worker played saved games on": len(resumed) == options.worker_starts - 2,
    "a learned model was used": any(game.models.max() > 0 for game in games),
}
if failed := [claim for claim, holds in checks.items() if not holds]:
    sys.exit("not true: " + "; ".join(failed))
