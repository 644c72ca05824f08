"""The network and how it learns."""

from kifumill_core.config.section import Section


class NetworkSettings(Section, frozen=True, kw_only=True):
    pass


class LearnerSettings(Section, frozen=True, kw_only=True):
    pass
