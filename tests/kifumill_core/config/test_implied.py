"""A game's record leaves out the settings that came after the first release, while it can."""

import json
from dataclasses import replace

import msgspec
import pytest

from generator.selfplay.provenance import carry_on, settings_text
from kifumill_core.config import Config
from kifumill_core.config.implied import IMPLIED
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.records.game import unsearched_game
from kifumill_core.shogi.notation import START_SFEN
from tests.delivery import SAMPLES

FIRST = msgspec.msgpack.decode((SAMPLES / "assignment-1.bin").read_bytes()[6:])
"""The sections as the first release stated them."""
FIRST_SEARCH = SearchSettings(**FIRST["search"], **IMPLIED["search"])
FIRST_SELFPLAY = SelfPlaySettings(**FIRST["selfplay"], **IMPLIED["selfplay"])


@pytest.mark.parametrize("name", ["search", "selfplay"])
def test_every_later_setting_has_an_implied_value(name):
    assert IMPLIED[name].keys() == {*getattr(Config(), name).__struct_fields__} - {*FIRST[name]}


def test_the_first_releases_rules_give_the_record_that_they_gave_then():
    record = {"search": FIRST["search"], "selfplay": FIRST["selfplay"], "resign_below": 0.0}
    assert settings_text(FIRST_SEARCH, FIRST_SELFPLAY, 0.0) == msgspec.json.encode(record).decode()


def test_a_saved_game_of_the_first_release_notes_only_the_rules_that_are_new_to_it():
    saved = replace(
        unsearched_game("0" * 32, START_SFEN, []),
        settings=json.dumps({name: FIRST[name] for name in IMPLIED}),
    )
    assert carry_on(saved, FIRST_SEARCH, FIRST_SELFPLAY).game.settings == saved.settings
    with_dfpn = msgspec.structs.replace(FIRST_SEARCH, dfpn_nodes=300)
    record = json.loads(carry_on(saved, with_dfpn, FIRST_SELFPLAY).game.settings)
    assert record["changes"] == [{"ply": 0, "search": {"dfpn_nodes": 300}}]
