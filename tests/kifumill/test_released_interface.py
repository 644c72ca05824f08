"""The two promises to users, against the list of what release 0.2 offered and stored.

1. What the user docs showed keeps working. A name may break only with an upgrade step in the
   changelog, and is then listed in `BREAKS`.
2. Whatever a release stored still opens. Each format's own tests open its samples, and the tests
   here see to it that no sample is changed or removed to make them pass.
"""

import hashlib
import inspect
import json
from functools import reduce
from pathlib import Path

import pytest

import kifumill
from kifumill_core.config.loading import load_config
from kifumill_core.run.folder import RunFolder
from tests.delivery import SAMPLES
from tests.kifumill.cli.test_options import COMMANDS

RELEASED = json.loads((SAMPLES.parent / "released-interface.json").read_text())
CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
BREAKS = ("ValuedMinibatch", "Game.extra_columns", "kifumill_core.run_folder")
ADDED_FIELDS = {"Minibatch": ["value"]}
"""These break code that unpacks the whole tuple, so they need an upgrade step too."""


@pytest.mark.parametrize("words", RELEASED["commands"])
def test_every_command_takes_its_flags(words):
    parameters = COMMANDS[tuple(words.split())].params
    flags = {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}
    assert set(RELEASED["commands"][words]) <= flags


@pytest.mark.parametrize("defaults", ["settings", "earlier_settings"])
def test_every_setting_takes_its_old_default(defaults):
    settings = RELEASED[defaults]
    config = load_config(None, [f"{key}={json.dumps(value)}" for key, value in settings.items()])
    taken = {key: reduce(getattr, key.split("."), config) for key in settings}
    assert json.loads(json.dumps(taken)) == settings


@pytest.mark.parametrize("name", [name for name in RELEASED["python"] if name not in BREAKS])
def test_every_name_takes_its_arguments_in_order(name):
    found, arguments = reduce(getattr, name.split("."), kifumill), RELEASED["python"][name]
    if arguments:
        now = [each for each in inspect.signature(found).parameters.values() if each.name != "self"]
        by_place = [each.name for each in now if each.kind != each.KEYWORD_ONLY]
        known = {*arguments, *ADDED_FIELDS.get(name, ())}
        assert set(arguments) <= {each.name for each in now}
        assert all(old == new for old, new in zip(arguments, by_place, strict=False))
        assert all(each.name in known or each.default is not each.empty for each in now)


@pytest.mark.parametrize("name", ["Answer", "Minibatch", "Outcome"])
def test_a_tuple_unpacks_into_as_many_fields(name):
    fields, added = getattr(kifumill, name)._fields, ADDED_FIELDS.get(name, ())
    assert [field for field in fields if field not in added] == RELEASED["python"][name]


@pytest.mark.parametrize("name", [*BREAKS, *ADDED_FIELDS])
def test_every_break_has_an_upgrade_step_in_the_changelog(name):
    section = CHANGELOG.read_text().partition("# Breaks and upgrades of the interface\n")[2]
    entries = section.partition("\n#")[0].split("\n- ")
    assert any(f"{name}`" in entry and "**Upgrade:**" in entry for entry in entries)


def test_the_manuals_way_to_draw_the_elo_curve(tmp_path):
    history = RunFolder.create(tmp_path).path / "history"
    assert kifumill.elo_chart(tmp_path) == ""
    history.mkdir(exist_ok=True)
    (history / "ratings.json").write_bytes((SAMPLES / "ratings-1.json").read_bytes())
    assert "<svg" in kifumill.elo_chart(str(tmp_path))
    with pytest.raises(kifumill.KifumillError, match="not a run folder"):
        kifumill.elo_chart(history)


def digest(sample):
    files = sorted(filter(Path.is_file, [sample, *sample.rglob("*")]))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]


def test_every_sample_that_a_release_stored_is_as_it_was():
    assert {name: digest(SAMPLES / name) for name in RELEASED["samples"]} == RELEASED["samples"]
