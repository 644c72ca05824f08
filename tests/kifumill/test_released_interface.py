"""What the first release offered must keep working. The list of it is never shortened."""

import inspect
import json
from functools import reduce
from pathlib import Path

import pytest

import kifumill
from kifumill_core.config.loading import load_config
from tests.kifumill.cli.test_options import COMMANDS

RELEASED = json.loads((Path(__file__).parents[1] / "data/released-interface.json").read_text())


@pytest.mark.parametrize("words", RELEASED["commands"])
def test_every_command_takes_its_flags(words):
    parameters = COMMANDS[tuple(words.split())].params
    flags = {flag for each in parameters for flag in (*each.opts, *each.secondary_opts)}
    assert set(RELEASED["commands"][words]) <= flags


def test_every_setting_takes_its_old_default():
    settings = RELEASED["settings"]
    config = load_config(None, [f"{key}={json.dumps(value)}" for key, value in settings.items()])
    assert {key: reduce(getattr, key.split("."), config) for key in settings} == settings


@pytest.mark.parametrize("name", RELEASED["python"])
def test_every_name_takes_its_arguments_in_order(name):
    found, arguments = reduce(getattr, name.split("."), kifumill), RELEASED["python"][name]
    if arguments:
        now = [each for each in inspect.signature(found).parameters.values() if each.name != "self"]
        by_place = [each.name for each in now if each.kind != each.KEYWORD_ONLY]
        assert set(arguments) <= {each.name for each in now}
        assert all(old == new for old, new in zip(arguments, by_place, strict=False))
        assert all(each.name in arguments or each.default is not each.empty for each in now)


@pytest.mark.parametrize("name", ["Minibatch", "Outcome"])
def test_a_tuple_unpacks_into_as_many_fields(name):
    assert list(getattr(kifumill, name)._fields) == RELEASED["python"][name]


def test_the_manuals_way_to_draw_the_elo_curve(tmp_path):
    from kifumill.ratings.history import read_ratings
    from kifumill.report.charts import elo_chart
    from kifumill_core.run_folder import RunFolder

    history = RunFolder.create(tmp_path).path / "history"
    history.mkdir(exist_ok=True)
    sample = Path(__file__).parents[1] / "data/formats/ratings-1.json"
    (history / "ratings.json").write_bytes(sample.read_bytes())
    assert "<svg" in elo_chart(read_ratings(RunFolder.open(str(tmp_path))))
