"""Opens the back end that the settings ask for. Its framework is imported only then."""

from kifumill_core.config.learning import LearnerSettings
from kifumill_core.system.cuda import require_torch
from trainer.backends.splitting import Framework, SplittingBackend


def open_backend(
    settings: LearnerSettings, gpu: int, ranks: int = 1, foreign: bool = False
) -> SplittingBackend:
    """`gpu` is a visible GPU's index, or -1 for the CPU. Raises if it cannot be used.

    `foreign` says that the network is another program's.
    """
    with_torch = settings.framework(ranks, foreign) == "torch"
    framework = _open_torch(settings, gpu, ranks) if with_torch else _open_chainer(settings, gpu)
    return SplittingBackend(framework, settings.batch_size // ranks)


def _open_torch(settings: LearnerSettings, gpu: int, ranks: int) -> Framework:
    require_torch(gpu)
    from trainer.backends.torch.backend import TorchFramework
    from trainer.backends.torch.device import TorchDevice

    return TorchFramework(settings, TorchDevice(gpu, settings.precision), ranks)


def _open_chainer(settings: LearnerSettings, gpu: int) -> Framework:
    from kifumill_core.network.chainer.device import ChainerDevice
    from trainer.backends.chainer import ChainerFramework

    device = ChainerDevice.open(
        gpu, settings.cudnn, "fp32" if settings.precision == "fp32" else "tf32"
    )
    return ChainerFramework(settings, device)
