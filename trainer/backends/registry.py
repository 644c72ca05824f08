"""Opens the back end that the settings ask for. Its framework is imported only then."""

from typing import TYPE_CHECKING

from kifumill_core.config.learning import LearnerSettings, NetworkSettings
from kifumill_core.system.cuda import require_torch
from trainer.backends.splitting import Framework, SplittingBackend

if TYPE_CHECKING:
    from trainer.backends.torch.module import UserModule


def open_backend(
    settings: LearnerSettings,
    gpu: int,
    ranks: int = 1,
    foreign: bool = False,
    module: "UserModule | None" = None,
) -> SplittingBackend:
    """`gpu` is a visible GPU's index, or -1 for the CPU. Raises if it cannot be used.

    `foreign` says that the network is another program's, and `module` that it is the user's own.
    """
    if module or settings.framework(ranks, foreign) == "torch":
        framework = _open_torch(settings, gpu, ranks, module)
    else:
        framework = _open_chainer(settings, gpu)
    return SplittingBackend(framework, settings.batch_size // ranks, module.name if module else "")


def open_module(network: NetworkSettings, gpu: int) -> "UserModule | None":
    """What `network.module` names, if anything. This runs its code."""
    if not network.module:
        return None
    require_torch(gpu)
    from trainer.backends.torch.module import UserModule

    return UserModule(network)


def _open_torch(
    settings: LearnerSettings, gpu: int, ranks: int, module: "UserModule | None"
) -> Framework:
    require_torch(gpu)
    from trainer.backends.torch.backend import TorchFramework
    from trainer.backends.torch.device import TorchDevice

    return TorchFramework(settings, TorchDevice(gpu, settings.precision), ranks, module)


def _open_chainer(settings: LearnerSettings, gpu: int) -> Framework:
    from kifumill_core.network.chainer.device import ChainerDevice
    from trainer.backends.chainer import ChainerFramework

    device = ChainerDevice.open(
        gpu, settings.cudnn, "fp32" if settings.precision == "fp32" else "tf32"
    )
    return ChainerFramework(settings, device)
