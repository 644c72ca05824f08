"""How games travel and are kept."""

from kifumill_core.config.section import Section


class DeliverySettings(Section, frozen=True, kw_only=True):
    pass


class StorageSettings(Section, frozen=True, kw_only=True):
    pass
