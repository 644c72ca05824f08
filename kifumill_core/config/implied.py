"""The settings that a stored game implies by not naming them.

A game's record holds its [search] and [selfplay] settings. Games that were stored before a setting
existed do not name it, and were played as if it had the value in `IMPLIED`. New games leave it out
too while it has that value, so that a seed always gives the same record, and `generate` knows a
game that it has stored before.
"""

from typing import Any

import msgspec

from kifumill_core.config.section import Section

IMPLIED: dict[str, dict[str, Any]] = {
    "search": {
        "q_span_floor": 0.0,
        "sampling_temperature": 1.0,
        "sampling_cutoff": 1.0,
        "close_call_ratio": 1.0,
        "reuse_tree": False,
        "early_stop": False,
        "policy_temperature": 1.0,
        "dfpn_nodes": 0,
        "dfpn_plies": 31,
    },
    "selfplay": {
        "limit_from_root": False,
        "opening_order": "random",
        "uniform_plies": 0,
        "opponent": "",
        "opponent_share": 0.1,
        "opponent_side": "random",
        "opponent_go": "",
        "opponent_options": "",
    },
}
"""By section and key. A new setting of these sections is added here, and no entry ever changes."""


def stated_settings(name: str, section: Section) -> dict[str, Any]:
    """What a game's record says of the section `name`: every value that is not implied."""
    values = msgspec.to_builtins(section).items()
    return dict(entry for entry in values if entry not in IMPLIED[name].items())
