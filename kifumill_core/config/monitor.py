"""What a trainer records for those who watch it."""

from typing import Annotated

from kifumill_core.config.section import Section, doc


class MonitorSettings(Section, frozen=True, kw_only=True):
    """`[monitor]`: the run's history and metrics."""

    seconds: Annotated[
        float, doc("Time between readings for the history and the metrics.", ge=0.05, le=3600)
    ] = 10.0
    tensorboard: Annotated[bool, doc("Write event files to RUN/tensorboard.")] = True
    prometheus_port: Annotated[
        int, doc("Serve Prometheus metrics on this port of 127.0.0.1. 0: do not.", ge=0, le=65_535)
    ] = 0
