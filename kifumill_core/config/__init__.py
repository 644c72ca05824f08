"""A run's settings: frozen, typed structs, one for each section of the TOML file."""

import msgspec

from kifumill_core.config.delivery import DeliverySettings, StorageSettings
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.config.learning import LearnerSettings, NetworkSettings
from kifumill_core.config.monitor import MonitorSettings
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.config.rating import RatingSettings
from kifumill_core.config.section import Section
from kifumill_core.config.steering import SteeringSettings
from kifumill_core.config.worker import WorkerSettings


class Config(Section, frozen=True, kw_only=True):
    """Every setting, by its section of the config file."""

    search: SearchSettings = msgspec.field(default_factory=SearchSettings)
    selfplay: SelfPlaySettings = msgspec.field(default_factory=SelfPlaySettings)
    worker: WorkerSettings = msgspec.field(default_factory=WorkerSettings)
    evaluator: EvaluatorSettings = msgspec.field(default_factory=EvaluatorSettings)
    delivery: DeliverySettings = msgspec.field(default_factory=DeliverySettings)
    storage: StorageSettings = msgspec.field(default_factory=StorageSettings)
    network: NetworkSettings = msgspec.field(default_factory=NetworkSettings)
    learner: LearnerSettings = msgspec.field(default_factory=LearnerSettings)
    steering: SteeringSettings = msgspec.field(default_factory=SteeringSettings)
    monitor: MonitorSettings = msgspec.field(default_factory=MonitorSettings)
    rating: RatingSettings = msgspec.field(default_factory=RatingSettings)
