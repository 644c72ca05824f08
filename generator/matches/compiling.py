"""What a match gives to `compile_ahead`."""

from generator.evaluators.standin import StandIn
from generator.matches.model_match import play_match
from generator.search.compiling import search_parts
from kifumill_core.config import Config
from kifumill_core.config.play import SelfPlaySettings
from kifumill_core.run.compilers import Part


def match_parts(gpu: int) -> list[Part]:
    return [use_match, *search_parts(gpu)]


def use_match() -> None:
    play_match(StandIn(), StandIn(), Config(selfplay=SelfPlaySettings(max_plies=6)), 1, 0)
