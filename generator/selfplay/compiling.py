"""Compiles what self-play needs, before it begins."""

from generator.evaluators.standin import StandIn
from generator.search.compiling import search_parts
from generator.selfplay.loop import SelfPlay
from kifumill_core.config.play import SearchSettings, SelfPlaySettings
from kifumill_core.config.worker import WorkerSettings
from kifumill_core.run.compilers import compile_ahead


def compile_kernels(gpu: int) -> None:
    """See that the cache has all that play on that GPU needs, and load the game loop."""
    compile_ahead([use_self_play, *search_parts(gpu)])
    use_self_play()


def use_self_play() -> None:
    """Play a game of one move."""
    settings = SearchSettings(simulations=1), SelfPlaySettings(max_plies=1), WorkerSettings()
    play = SelfPlay(*settings, StandIn(), 0, name="", seed=0, on_game=lambda game: None, games=1)
    play.start()
    play.wait()
