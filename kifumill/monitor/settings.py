"""A run's settings and their changes, as `status` and `report` show them."""

import time

import msgspec

from kifumill_core.config.schema import as_toml
from kifumill_core.run.settings_history import SettingsHistory, Value, Values, unusual

_SHOWN_OTHERS = 6
_HEADLINE = (
    "search.algorithm",
    "search.simulations",
    "network.blocks",
    "network.channels",
    "learner.learning_rate",
)


class SettingChange(msgspec.Struct, frozen=True):
    """One setting's change, with the start that made it."""

    time: float
    """Unix time."""
    command: str
    games: int
    """That the run held by then."""
    generation: int | None
    key: str
    old: Value
    new: Value
    lasting: bool

    @property
    def when(self) -> str:
        return time.strftime("%Y-%m-%d %H:%M", time.localtime(self.time))


def setting_changes(history: SettingsHistory) -> list[SettingChange]:
    """Oldest first."""
    return [
        SettingChange(
            start.time, start.command, start.games, start.generation, *change, start.lasting
        )
        for start, changes in history.changes()
        for change in changes
    ]


def settings_rows(values: Values, changes: list[SettingChange]) -> list[tuple[str, str]]:
    """Labels and texts for the settings in force and their last change."""
    if not all(key in values for key in _HEADLINE):
        return []
    text = "{}, {:,} simulations; network {}x{}, learning rate {}".format(
        *(values[key] for key in _HEADLINE)
    )
    others = [f"{k}={as_toml(value)}" for k, value in unusual(values).items() if k not in _HEADLINE]
    rows = [("settings", f"{text}; {_some(others)}" if others else text)]
    if lasting := [change for change in changes if change.lasting]:
        last = lasting[-1]
        changed = [
            f"{change.key} from {as_toml(change.old)} to {as_toml(change.new)}"
            for change in lasting
            if change.time == last.time
        ]
        rows.append(("changed", f"{last.when}, at {last.games:,} games: {_some(changed)}"))
    return rows


def _some(items: list[str]) -> str:
    more = len(items) - _SHOWN_OTHERS
    return ", ".join(items[:_SHOWN_OTHERS]) + (f" and {more} more" if more > 0 else "")
