"""A run remembers its settings, and their changes."""

import errno
import shutil
from pathlib import Path

import pytest

from kifumill_core.config.loading import load_config
from kifumill_core.run import settings_history
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.settings_history import read_settings_history, remember_settings
from kifumill_core.store.reader import read_totals
from kifumill_core.system.errors import KifumillError
from tests.learning import run_with_games

ROOT = Path(__file__).parents[3]
SAMPLES = ROOT / "tests/data/formats"
CHOSEN = ("search.algorithm=puct", "learner.learning_rate=1e-05")


@pytest.fixture
def run(tmp_path):
    return RunFolder.create(tmp_path / "run")


def start(run, command, *overrides, config=None):
    remember_settings(
        run, loaded := load_config(config, overrides), command, read_totals(run).games
    )
    return loaded


def changes(run):
    return [list(map(str, found)) for _, found in read_settings_history(run).changes()]


@pytest.mark.parametrize("name", ["cpu", "gpu", "cluster"])
def test_the_file_gives_the_same_config_and_starting_with_it_changes_nothing(run, name, caplog):
    awkward = 'selfplay.openings=定跡\u3000"a" \\ #\x7f\x1b\n[x].sfen'
    config = start(run, "run", *CHOSEN, awkward, config=ROOT / "configs" / f"{name}.toml")
    assert start(run, "run", config=run.config) == config
    assert len(read_settings_history(run).starts) == 1
    assert caplog.text == ""


def test_a_start_without_its_options_warns_of_each_and_says_how_to_go_back(run, caplog):
    first = start(run, "run", *CHOSEN)
    run_with_games(run.path, range(3))
    assert start(run, "trainer") == load_config(run.config)
    expected = [
        'search.algorithm from "puct" to "gumbel"',
        "learner.learning_rate from 1e-05 to 0.008",
    ]
    assert changes(run) == [expected]
    assert caplog.messages[:2] == [f"this start changes {change}" for change in expected]
    assert load_config(Path(caplog.messages[2].split()[-1])) == first
    assert read_settings_history(run).starts[-1].games == 3


def test_a_command_changes_only_the_settings_that_it_uses(run):
    start(run, "generate", *CHOSEN, "learner.enabled=false")
    start(run, "train", "learner.learning_rate=0.5")
    start(run, "generate", "search.algorithm=puct", "search.simulations=9")
    config = load_config(run.config)
    assert (config.search.simulations, config.learner.learning_rate) == (9, 0.5)
    assert [len(found) for found in changes(run)] == [1, 1]


def test_games_generated_beside_a_trainer_leave_its_settings_in_force(run, caplog):
    start(run, "generate", *CHOSEN)
    config = start(run, "run", *CHOSEN)
    start(run, "generate")
    assert load_config(run.config) == config
    assert changes(run) == [['search.algorithm from "puct" to "gumbel"']]
    assert "for these games only" in caplog.text


def test_a_users_own_text_in_config_toml_is_kept(run, caplog):
    run.config.write_text("search.simulations = 7  # mine")
    start(run, "run", config=run.config)
    assert (run.path / "history/config-1.toml").read_text().endswith("# mine")
    assert "config-1.toml" in caplog.text


def test_a_full_disk_does_not_stop_a_start(run, monkeypatch, caplog):
    def write(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(settings_history, "write_atomic", write)
    start(run, "run")
    assert "settings are not recorded" in caplog.text


def test_the_stored_samples_still_open_and_settings_that_are_new_are_no_change(run, caplog):
    (run.path / "history").mkdir()
    shutil.copy(SAMPLES / "settings-history-1.json", run.path / "history/settings.json")
    start(run, "run", "search.simulations=200", "learner.learning_rate=0.001")
    assert changes(run) == [['search.algorithm from "puct" to "gumbel"']]
    assert caplog.text == ""
    assert load_config(SAMPLES / "config-1.toml").search.algorithm == "puct"


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ('{"format":2}', "upgrade"),
        ('{"format":1,"sta', "restore"),
        ('{"x":' + "[" * 9999, "restore"),
    ],
)
def test_a_history_that_cannot_be_read_is_never_overwritten(run, text, remedy):
    (run.path / "history").mkdir()
    (run.path / "history/settings.json").write_text(text)
    with pytest.raises(KifumillError, match=remedy):
        start(run, "run")
    assert (run.path / "history/settings.json").read_text() == text
