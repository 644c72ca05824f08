import logging

from kifumill_core.system.logs import BoundedLog


def say(handler, text, level=logging.INFO):
    handler.handle(logging.makeLogRecord({"msg": text, "levelno": level, "levelname": "WARNING"}))


def test_a_log_keeps_its_newest_lines_within_its_limit(tmp_path):
    log = BoundedLog(tmp_path / "a.log", megabytes=4 / 1024)
    say(log, "x" * 10_000)
    for number in range(1000):
        say(log, f"line {number}")
        assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 4096
    lines = ((tmp_path / "a.log.1").read_text() + (tmp_path / "a.log").read_text()).splitlines()
    assert [int(line.split()[-1]) for line in lines] == list(range(1000 - len(lines), 1000))
    assert len(lines) > 60


def test_a_full_disk_drops_lines_quietly_and_logging_goes_on(tmp_path, capsys):
    path = tmp_path / "a.log"
    path.symlink_to("/dev/full")
    log = BoundedLog(path)
    say(log, "dropped")
    path.unlink()
    say(log, "kept", logging.WARNING)
    assert path.read_text().endswith(" warning: kept\n")
    assert capsys.readouterr().err == ""
