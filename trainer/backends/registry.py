"""Opens the back end that the settings ask for. Its framework is imported only then."""

from kifumill_core.config.learning import LearnerSettings
from trainer.backends.protocol import Backend


def open_backend(settings: LearnerSettings, gpu: int) -> Backend:
    """`gpu` is a visible GPU's index, or -1 for the CPU. Raises if it cannot be used."""
    from kifumill_core.chainer.device import ChainerDevice
    from trainer.backends.chainer import ChainerBackend

    return ChainerBackend(settings, ChainerDevice.open(gpu, settings.cudnn, settings.precision))
