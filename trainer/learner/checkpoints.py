"""RUN/checkpoints/STEP.npz: all that a learner needs to go on.

A checkpoint is a NumPy archive, written atomically and read without pickle. `progress` is JSON with
the format's version; `weights/*`, `moments/*` and `averages/*` are float32; `checksum` covers all.
"""

import io
import logging
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kifumill_core.config.learning import NetworkSettings
from kifumill_core.model.weights import Weights
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_report import Losses
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import write_atomic
from trainer.learner.feed import FeedState

CHECKPOINT_FORMAT = 1

log = logging.getLogger(__name__)


class Progress(msgspec.Struct, kw_only=True):
    format: int = CHECKPOINT_FORMAT
    lineage: str
    """Drawn when learning starts from random weights. Its models carry it."""
    network: NetworkSettings
    step: int = 0
    samples: int = 0
    offered_step: int = 0
    """When a model was last offered for publishing."""
    rate_scale: float = 1.0
    """Below 1 after a divergence."""
    divergences: int = 0
    feed: FeedState = msgspec.field(default_factory=FeedState)
    first_training: Losses | None = None
    training: Losses | None = None
    first_held_out: Losses | None = None
    held_out: Losses | None = None


class Checkpoint(NamedTuple):
    progress: Progress
    weights: Weights
    moments: Weights
    averages: Weights


def save_checkpoint(run: RunFolder, checkpoint: Checkpoint, keep: int) -> None:
    arrays: dict[str, Any] = {
        "progress": np.frombuffer(msgspec.json.encode(checkpoint.progress), np.uint8),
        **{f"weights/{name}": array for name, array in checkpoint.weights.items()},
        **{f"moments/{name}": array for name, array in checkpoint.moments.items()},
        **{f"averages/{name}": array for name, array in checkpoint.averages.items()},
    }
    archive = io.BytesIO()
    np.savez(archive, checksum=_checksum(arrays), **arrays)
    run.checkpoints.mkdir(exist_ok=True)  # moving it away is how a user begins a new network
    write_atomic(run.checkpoint(checkpoint.progress.step), archive.getvalue())
    for old in _checkpoint_paths(run)[:-keep]:
        old.unlink()


def load_checkpoint(run: RunFolder) -> Checkpoint | None:
    """The newest that is whole. Damaged ones are renamed, so that retention ignores them."""
    for path in reversed(_checkpoint_paths(run)):
        data = path.read_bytes()  # a file that cannot be read is not thereby damaged
        try:
            return _decode(data, path)
        except KifumillError:
            raise
        except Exception as error:  # zipfile and NumPy fail on damage in many ways
            aside = path.replace(path.with_suffix(".damaged"))
            log.warning("%s is damaged (%s): kept as %s and not used", path, error, aside.name)
    return None


def check_network(run: RunFolder, checkpoint: Checkpoint, network: NetworkSettings) -> None:
    needed = [
        f"network.{key} = {str(value).lower()}"
        for key, value in msgspec.structs.asdict(checkpoint.progress.network).items()
        if key not in ("seed", "first_model") and value != getattr(network, key)
    ]
    if needed:
        raise KifumillError(
            f"this run's network has {' and '.join(needed)}: set that, "
            f"or move {run.checkpoints} away to learn a new one from the same games"
        )


def _checkpoint_paths(run: RunFolder) -> list[Path]:
    paths = (path for path in run.checkpoints.glob("*.npz") if path.stem.isdecimal())
    return sorted(paths, key=lambda path: int(path.stem))


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    """A zip file's own CRCs miss damage to its directory, which can hide whole members."""
    checksum = 0
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum


def _decode(data: bytes, path: Path) -> Checkpoint:
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        progress = msgspec.json.decode(archive["progress"].tobytes())
        if (version := progress["format"]) > CHECKPOINT_FORMAT:
            raise KifumillError(f"{path} has checkpoint format {version}: upgrade kifumill")
        arrays = dict(archive)
    if arrays.pop("checksum") != _checksum(arrays):
        raise ValueError("its checksum does not match")
    groups = (
        {name.removeprefix(group): arrays[name] for name in arrays if name.startswith(group)}
        for group in ("weights/", "moments/", "averages/")
    )
    return Checkpoint(msgspec.convert(progress, Progress), *groups)
