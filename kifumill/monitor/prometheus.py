"""A Prometheus endpoint on loopback. A scrape gets the latest reading, and touches no file."""

import socket
from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from kifumill.monitor.alarms import Kind
from kifumill.monitor.overview import Overview
from kifumill_core.run.decisions import Action
from kifumill_core.run.reports.worker import PLAYING
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import printable

HOST = "127.0.0.1"
_WORKER_RATES = {
    "positions_per_second": "Moves that the worker plays a second.",
    "evaluations_per_second": "Positions that its network evaluates a second.",
    "batch_fill": "The share of its network batches that is filled.",
}


def check_port(port: int) -> None:
    """Refuse a port that is taken, before anything has started."""
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        raise KifumillError(
            f"cannot serve metrics on {HOST}:{port} ({error.strerror}): "
            "change monitor.prometheus_port"
        ) from None


class Endpoint:
    """The recorder's thread sets `latest`, and the server's threads read it."""

    def __init__(self, port: int, latest: Overview) -> None:
        self.latest = latest
        registry = CollectorRegistry()
        registry.register(self)
        self._server, _ = start_http_server(port, HOST, registry)

    def collect(self) -> Iterator[Metric]:
        overview = self.latest
        yield CounterMetricFamily("kifumill_games", "Games stored.", overview.games)
        yield CounterMetricFamily("kifumill_positions", "Positions stored.", overview.positions)
        for name, (meaning, value) in _gauges(overview).items():
            if value is not None:
                yield GaugeMetricFamily(f"kifumill_{name}", meaning, value)
        yield from _worker_metrics(overview)
        yield _decision_counts(overview)
        raised = Counter(alarm.kind for alarm in overview.warnings)
        warnings = GaugeMetricFamily("kifumill_warning", "1 while it is raised.", labels=["kind"])
        for kind in get_args(Kind):
            warnings.add_metric([kind], min(1, raised[kind]))
        yield warnings

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()


def _gauges(overview: Overview) -> dict[str, tuple[str, float | None]]:
    gauges: dict[str, tuple[str, float | None]] = {
        "reading_timestamp_seconds": ("When these figures were read.", overview.time),
        "generation": ("The newest model.", overview.generation),
        "workers_playing": ("Workers that are playing.", len(overview.playing)),
        "rejected_batches": ("Batches that were refused.", overview.rejected_batches),
        "missing_batches": ("Acknowledged, but no longer in the run.", overview.missing_batches),
        "games_disk_bytes": ("Room that the games take.", overview.disk.game_bytes),
        "disk_free_bytes": ("Room left on the run's disk.", overview.disk.free_bytes),
        "elo": ("Of the last model that was rated.", overview.elo.elo if overview.elo else None),
    }
    if doubling := overview.doubling:
        gauges["doubling_elo"] = "Gained in the last doubling of games.", doubling.elo
        gauges["doubling_elo_low"] = "The low end of its 95% interval.", doubling.low
        gauges["doubling_elo_high"] = "The high end of its 95% interval.", doubling.high
    if learner := overview.learner:
        samples = learner.samples_per_position if learner.wanted_per_position else None
        gauges["learner_samples_per_position"] = "The training that new positions get.", samples
        gauges["learner_step"] = "Minibatches trained on.", learner.step
        gauges["learner_backlog_samples"] = "Samples still to train on.", learner.backlog
        for data, losses in (("training", learner.training), ("held_out", learner.held_out)):
            if losses is not None:
                gauges[f"{data}_policy_loss"] = "Cross-entropy in nats.", losses.policy
                gauges[f"{data}_value_loss"] = "Cross-entropy in nats.", losses.value
    return gauges


def _decision_counts(overview: Overview) -> Metric:
    made = Counter(decision.action for decision in overview.decisions)
    counts = CounterMetricFamily("kifumill_decisions", "Made by steering.", labels=["action"])
    for action in get_args(Action):
        counts.add_metric([action], made[action])
    return counts


def _worker_metrics(overview: Overview) -> Iterator[Metric]:
    def family(name: str, meaning: str) -> GaugeMetricFamily:
        return GaugeMetricFamily(f"kifumill_worker_{name}", meaning, labels=["worker"])

    rates = {name: family(name, meaning) for name, meaning in _WORKER_RATES.items()}
    model = family("generation", "The model that it plays.")
    contact = family("last_contact_timestamp_seconds", "When it was last heard from.")
    for worker in overview.workers:
        if worker.report.state == PLAYING:
            model.add_metric([printable(worker.name)], worker.report.generation)
            for name, rate in rates.items():
                rate.add_metric([printable(worker.name)], getattr(worker.report, name))
    for worker in (*overview.workers, *overview.silent_workers):
        contact.add_metric([printable(worker.name)], worker.last_contact)
    yield from (*rates.values(), model, contact)
