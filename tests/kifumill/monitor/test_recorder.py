import errno
import os
import shutil
import socket
import struct
import subprocess
import sys
import threading
from http.client import HTTPConnection
from pathlib import Path

import msgspec
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from kifumill.monitor.events import CURVE_POINTS, Event, EventFolder, Scalars
from kifumill.monitor.prometheus import check_port
from kifumill.monitor.recorder import Recorder, record_run
from kifumill_core.config.monitor import MonitorSettings
from kifumill_core.run import throughput
from kifumill_core.run.throughput import MOST_SPANS, Throughput, read_throughput
from kifumill_core.system.errors import KifumillError
from scripts.checks.harness import wait_for
from tests.watching import HOSTILE, contact, publish, rate, serve

SAMPLE = Path(__file__).parents[2] / "data" / "formats" / "throughput-1.json"


def scalars(folder, tag):
    found = []
    for path in sorted(folder.iterdir()):
        data = path.read_bytes()
        while data:
            (length,) = struct.unpack_from("<Q", data)
            event, data = Event.FromString(data[12 : 12 + length]), data[16 + length :]
            found += [(event.step, v.simple_value) for v in event.summary.value if v.tag == tag]
    return found


def test_weeks_of_readings_stay_bounded_and_lose_nothing():
    history = Throughput()
    for _ in range(20_000):
        history.add(100, {"a": 3, "b": 1})
    assert MOST_SPANS / 2 <= len(history.seconds) <= MOST_SPANS
    assert (sum(history.seconds), sum(history.workers["a"])) == (2e6, 6e6)
    assert max(history.seconds) <= 1.1 * min(history.seconds[:-1])


def test_workers_that_come_and_go_are_folded_together(monkeypatch):
    monkeypatch.setattr(throughput, "MOST_WORKERS", 3)
    history = Throughput()
    for number in range(10):
        history.add(1, {"steady": 5, f"job{number}": 2})
    assert set(history.workers) == {"steady", "job8", "job9"}
    assert (sum(history.workers["steady"]), sum(history.others)) == (50, 16)


def test_the_sample_of_format_1_opens_and_a_newer_format_is_kept(run, caplog):
    (run.path / "history").mkdir()
    path = Path(shutil.copy(SAMPLE, run.path / "history" / "throughput.json"))
    assert msgspec.to_builtins(read_throughput(run)) == msgspec.json.decode(SAMPLE.read_bytes())
    path.write_text('{"format": 2}')
    serve(run, contact("a"))
    Recorder(run, MonitorSettings()).record(10)
    assert "upgrade kifumill" in caplog.text and path.read_text() == '{"format": 2}'
    path.write_text('{"format": 1, "seconds": [1]}')
    assert read_throughput(run) == Throughput()


def test_a_resumed_run_goes_on_with_its_history_and_repeats_no_point(run):
    serve(run, contact("a"))
    for generation in (1, 2):
        publish(run, generation)
        rate(run, 0, 100 * generation, gain=90)
        Recorder(run, MonitorSettings()).record(10)
    boards = run.path / "tensorboard"
    assert read_throughput(run).workers == {"a": [1000, 1000]}
    assert scalars(boards / "play", "play/positions_per_second") == [(10, 100), (20, 100)]
    assert scalars(boards / "learner", "policy_loss/held_out") == [(100, 3.25), (200, 3.0)]
    assert scalars(boards / "elo", "elo/rating") == [(0, 0), (1, 200)]
    assert scalars(boards / "gain", "doubling/elo") == [(1, 90)]


def test_event_files_keep_the_newest_within_their_bound(tmp_path):
    folder = EventFolder(tmp_path, most_bytes=8000)
    for step in range(1000):
        folder.append([Scalars(1.0, step, {"x": step})])
    steps = [step for step, _ in scalars(tmp_path, "x")]
    assert steps == list(range(steps[0], 1000))
    assert 4000 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 8000


def test_a_growing_curve_is_appended_to_and_then_thinned(tmp_path):
    folder, curve = EventFolder(tmp_path), [Scalars(1.0, n, {"x": n}) for n in range(5000)]
    folder.show(curve[:2])
    files = list(tmp_path.iterdir())
    folder.show(curve[:3])
    assert list(tmp_path.iterdir()) == files and len(scalars(tmp_path, "x")) == 3
    folder.show(curve)
    assert CURVE_POINTS / 2 <= len(scalars(tmp_path, "x")) <= CURVE_POINTS


def test_event_files_do_not_bring_pytorch_into_the_collector(tmp_path):
    (tmp_path / "torch.py").write_text("raise SystemExit(1)")
    subprocess.run(
        [sys.executable, "-c", "import kifumill.monitor.events"], cwd=tmp_path, check=True
    )


def test_a_full_disk_is_said_once_and_outlived(run, monkeypatch, caplog):
    serve(run, contact("a"))
    recorder, real_open = Recorder(run, MonitorSettings()), Path.open

    def full(path, mode="r", *rest, **options):
        if mode in ("wb", "ab"):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real_open(path, mode, *rest, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", full)
        recorder.record(10)
        recorder.record(10)
    recorder.record(10)
    assert caplog.text.count("No space left") == 2  # the history, and TensorBoard
    assert read_throughput(run).workers == {"a": [1000] * 3}
    assert scalars(run.path / "tensorboard" / "play", "play/workers") == [(30, 1)]


def test_the_endpoint_serves_on_loopback_until_the_stop(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        settings = MonitorSettings(seconds=0.05, tensorboard=False, prometheus_port=port)
        with pytest.raises(KifumillError, match="prometheus_port"):
            check_port(settings.prometheus_port)

    def listeners():
        sockets = psutil.Process().net_connections()
        return [s.laddr.ip for s in sockets if s.status == "LISTEN" and s.laddr.port == port]

    serve(run, contact(HOSTILE), contact("lost", ago=99))
    stop = threading.Event()
    thread = threading.Thread(target=record_run, args=(run, settings, stop))
    thread.start()
    try:
        wait_for(listeners, "the endpoint")
        assert listeners() == ["127.0.0.1"]
        connection = HTTPConnection("127.0.0.1", port, timeout=60)
        connection.request("GET", "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
    finally:
        stop.set()
        thread.join()
    values = {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}
    assert values["kifumill_worker_positions_per_second", HOSTILE.replace("\x1b", "?")] == 100
    assert values["kifumill_warning", "silent_worker"] == 1
    assert values["kifumill_warning", "lopsided"] == values["kifumill_games_total",] == 0
    assert not listeners() and not (run.path / "tensorboard").exists()
