import json

import pytest


def test_a_truncated_hcpe3_gives_its_whole_games_a_warning_and_status_0(kifumill, tmp_path, caplog):
    assert kifumill("export run x.hcpe3") == (0, "Exported 2 games (30 positions) to x.hcpe3.\n")
    (tmp_path / "cut.hcpe3").write_bytes((tmp_path / "x.hcpe3").read_bytes()[:-9])
    status, said = kifumill("import cut.hcpe3 --dir new")
    assert (status, said) == (0, "Imported 1 game (10 positions) into new.\n")
    assert "cut.hcpe3, record 2: the file is truncated" in caplog.text


def test_filters_and_new_reach_the_export(kifumill):
    assert "0 games" in kifumill("export run a.sfen --generation 1:")[1]
    assert "0 games" in kifumill("export run b.sfen --worker other")[1]
    assert "2 games" in kifumill("export run c.sfen --new")[1]
    assert "0 games" in kifumill("export run d.sfen --new")[1]


@pytest.mark.parametrize("extension", ["psv", "hcpe", "hcpe3", "csa", "kif"])
def test_scores_are_read_and_written_at_the_scale_given(kifumill, tmp_path, extension):
    (tmp_path / "a.csa").write_text("PI\n+\n+7776FU\n'** 600\n%TORYO\n")
    kifumill("import a.csa --dir first --score-scale 600")
    kifumill(f"export first b.{extension} --score-scale 465")
    kifumill(f"import b.{extension} --dir second --score-scale 465")
    kifumill("export second c.csa")
    assert "'** 756\n" in (tmp_path / "c.csa").read_text()


def test_a_terminal_gets_a_progress_bar(kifumill, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert "100%" in kifumill("export run x.psv")[1]


def test_one_unreadable_file_fails_the_command_and_costs_no_other(kifumill, tmp_path):
    kifumill("export run good.csa")
    (tmp_path / "empty.csa").touch()
    status, said = kifumill("import empty.csa good.csa --dir new")
    assert (status, "Imported 2 games" in said, "import empty.csa" in said) == (2, True, True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("export run x.pgn", "names no format"),
        ("export nowhere x.csa", "not a run folder"),
        ("export run x.csa --generation new", "is no range"),
        ("export run x.psv --score-scale 0", "--score-scale 0 is not between"),
        ("import run --dir new --score-scale nan", "--score-scale nan is not between"),
        ("import missing.csa --dir new", "cannot read missing.csa"),
        ("import run/run.json --dir new", "names no format"),
        ("import run/shards --dir new", "holds no .hcpe3"),
        ("import run --dir run", "cannot be merged into itself"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(kifumill, tmp_path, line, cause):
    status, said = kifumill(line)
    assert (status, said.count("\n"), cause in said) == (2, 1, True)
    assert [each.name for each in tmp_path.iterdir()] == ["run"]


def test_the_bench_imports_every_made_up_position_or_the_file_given(kifumill):
    assert json.loads(kifumill("bench import --positions 12345 --json")[1])["positions"] == 12345
    kifumill("export run x.hcpe3")
    assert kifumill("bench import x.hcpe3")[1].endswith("on one core, of 30\n")
