"""Opens the back end that the settings ask for. Its framework is imported only then."""

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.system.cuda import require_torch
from trainer.backends.protocol import Backend


def open_backend(settings: LearnerSettings, gpu: int, ranks: int = 1) -> Backend:
    """`gpu` is a visible GPU's index, or -1 for the CPU. Raises if it cannot be used."""
    if settings.backend == "torch":
        require_torch(gpu)
        from trainer.backends.torch.backend import TorchBackend
        from trainer.backends.torch.device import TorchDevice

        return TorchBackend(settings, TorchDevice(gpu, settings.precision), ranks)
    from kifumill_core.chainer.device import ChainerDevice
    from trainer.backends.chainer import ChainerBackend

    device = ChainerDevice.open(
        gpu, settings.cudnn, "fp32" if settings.precision == "fp32" else "tf32"
    )
    return ChainerBackend(settings, device)
