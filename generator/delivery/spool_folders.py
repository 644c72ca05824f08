"""Where spools lie, and what can be seen of one without its lock."""

import os
from pathlib import Path


def default_root(target: str) -> Path:
    """Where spools lie when the user names none: in the run folder, if the worker has it."""
    if "://" not in target:
        return Path(target) / "spools"
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    return Path(state) / "kifumill" / "spools"


def usable_spools(root: Path) -> list[Path]:
    """The spools under `root`, without those of another user that we may not write to."""
    return [each for each in root.glob("spool-*/") if os.access(each, os.R_OK | os.W_OK | os.X_OK)]


def holds_games(folder: Path) -> bool:
    """Whether a spool has unfinished games or undelivered ones."""
    return (folder / "unfinished.kmb").exists() or holds_game_batches(folder)


def holds_game_batches(folder: Path) -> bool:
    """Whether a spool has finished games that await their ack."""
    return any(folder.glob("outbox/*/*.kmb"))
