import io
import json

import pytest
from rich.console import Console
from typer.testing import CliRunner

from kifumill.cli import app
from kifumill.monitor import sampling, screen
from kifumill.monitor.disk import read_disk_use
from kifumill.monitor.latest import latest_models
from kifumill.monitor.overview import read_overview
from kifumill_core.config.delivery import StorageSettings
from kifumill_core.store.shards import list_shards, shard_path
from kifumill_core.store.writer import GameWriter
from tests.games import random_game
from tests.watching import HOSTILE, contact, decide, publish, rate, serve, store


def status(run, *options):
    result = CliRunner().invoke(app, ["status", str(run.path), *options], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


@pytest.fixture
def long_run(run):
    """Sixty shards of two games each. A game's seed is its place in the run."""
    writer = GameWriter(run, StorageSettings(shard_mb=1e-6))
    store(run, [random_game(seed, 6) for seed in range(120)], batch=2, writer=writer)
    return run


def test_an_empty_run_has_a_status(run):
    assert "0 games, 0 positions, no model yet" in status(run)
    assert json.loads(status(run, "--json"))["warnings"] == []


def test_text_and_json_both_have_workers_elo_and_warnings(run):
    rate(run, 0, 312)
    serve(run, contact("node1/0", positions_per_second=1234.0), contact("node2/0", ago=600))
    text, state = status(run), json.loads(status(run, "--json"))
    assert "+312 for model 1" in text and "no word for 10 min from node2/0" in text
    assert text.splitlines()[-1].split()[:2] == ["node1/0", "1,234"]
    assert state["elo"]["elo"] == 312 and state["warnings"][0]["kind"] == "silent_worker"


def test_text_and_json_both_have_the_last_doubling_and_the_decisions(run):
    publish(run, 1)
    rate(run, 0, 312, gain=115)
    decide(run, "grow")
    text, state = " ".join(status(run).split()), json.loads(status(run, "--json"))
    assert "+115 Elo in the last doubling of games (95% interval +80 to +150" in text
    assert "at model 1: grown to 3x48" in text and "until the grown network beats it" in text
    assert (state["doubling"]["low"], state["decisions"][0]["action"]) == (80, "grow")


def test_a_name_is_neither_markup_nor_an_escape_sequence(run):
    serve(run, contact(HOSTILE), contact(HOSTILE + "2", ago=600))
    assert "\x1b" not in (text := status(run))
    assert text.count(HOSTILE.replace("\x1b", "?")) == 3


def test_256_workers_fit_a_small_terminal_with_the_worst_first(run, monkeypatch):
    fast = [contact(f"node{n}") for n in range(254)]
    serve(run, *fast, contact("slow", positions_per_second=1.0), contact("lost", ago=99))
    monkeypatch.setattr(screen, "follow_overview", lambda run: [read_overview(run)])
    shown = io.StringIO()
    terminal = {"force_terminal": True, "force_interactive": True, "_environ": {"TERM": "xterm"}}
    screen.watch(run, Console(file=shown, width=80, height=24, color_system=None, **terminal))
    lines = shown.getvalue().split("\x1b[H")[-1].splitlines()
    header = next(n for n, line in enumerate(lines) if "bottleneck" in line)
    assert [line.split()[0] for line in lines[header + 1 : header + 3]] == ["lost", "slow"]
    assert len(lines) == 24 and f"and {256 - (22 - header)} more" in lines[-1]


def test_recent_games_come_from_the_newest_shards_alone(long_run, monkeypatch):
    scanned, scan = [], sampling.list_frames
    monkeypatch.setattr(
        sampling, "list_frames", lambda run, shard: scanned.append(shard) or scan(run, shard)
    )
    assert [game.seed for game in sampling.recent_games(long_run, 5)] == [119, 118, 117, 116, 115]
    assert len(scanned) == 3


def test_a_sample_is_the_whole_of_a_small_run_and_spans_a_large_one(long_run):
    assert [game.seed for game in sampling.spread_games(long_run, 120)] == list(range(120))
    seeds = [game.seed for game in sampling.spread_games(long_run, 10)]
    assert (len(set(seeds)), seeds[0], seeds[-1]) == (10, 0, 119)


def test_a_damaged_batch_is_left_out_of_a_sample(long_run):
    path = shard_path(long_run, 58)
    path.write_bytes(path.read_bytes()[:-8] + b"damaged!")
    assert [game.seed for game in sampling.recent_games(long_run, 4)] == [119, 118, 115, 114]


def test_disk_use_is_close_after_old_shards_are_deleted(long_run):
    for number in range(10):
        shard_path(long_run, number).unlink()
    size = sum(shard_path(long_run, number).stat().st_size for number in list_shards(long_run))
    assert read_disk_use(long_run).game_bytes == pytest.approx(size, rel=0.05)


def test_only_the_end_of_the_learners_history_is_read(run):
    for generation in range(100):
        publish(run, generation)
    generations = [model.generation for model in latest_models(run)]
    assert generations[-3:] == [97, 98, 99] and len(generations) < 12
