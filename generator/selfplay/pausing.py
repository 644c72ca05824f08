"""Holding self-play up while its games cannot be kept."""

from generator.selfplay.loop import SelfPlay
from kifumill_core.system.pauses import Pause


def pause_of(play: SelfPlay) -> Pause:
    """A pause that stops `play`'s search threads for as long as it has a reason."""
    return Pause("play", lambda reason: play.pause() if reason else play.unpause())
