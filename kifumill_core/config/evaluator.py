"""How a worker runs the network."""

from kifumill_core.config.section import Section


class EvaluatorSettings(Section, frozen=True, kw_only=True):
    pass
