"""RUN/checkpoints/STEP.npz: all that a learner needs to go on.

A checkpoint is a NumPy archive, written atomically and read without pickle. `progress` is JSON with
the format's version; `weights/*`, `moments/*` and `averages/*` are float32; `checksum` covers all.
From format 2, `graph` holds the ONNX graph of a network that is not ours.
"""

import io
import logging
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kifumill_core.config import Config
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.model.weights import Weights
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.learner_report import Accuracy, Losses
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import write_atomic
from trainer.backends.protocol import State
from trainer.learner.feeds.feed import FeedState

CHECKPOINT_FORMAT = 2

log = logging.getLogger(__name__)


class Progress(msgspec.Struct, kw_only=True):
    """All that a checkpoint holds beside its arrays."""

    format: int = CHECKPOINT_FORMAT
    lineage: str
    """Drawn when a network starts to learn, or grows. Its models carry it."""
    network: NetworkSettings
    """Its present size. For a network with a graph of its own, only the seed counts."""
    started_from: str = ""
    """The name of the user's model whose weights it began with, if any."""
    kin: str = ""
    """That file's SHA-256, while its models may follow that one with no match."""
    began: int = 0
    """The step at which the optimiser began: 0, or when the network last grew."""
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
    held_out_positions: int = 0
    test: Accuracy | None = None


class Checkpoint(NamedTuple):
    """All that a learner needs to go on."""

    progress: Progress
    weights: Weights
    moments: Weights
    averages: Weights
    graph: bytes = b""

    def state(self) -> State:
        """What a back end restores."""
        return State(self.progress.step - self.progress.began, *self[1:])


def save_checkpoint(run: RunFolder, checkpoint: Checkpoint, keep: int) -> None:
    """Write it durably, and delete all but the newest `keep`."""
    run.checkpoints.mkdir(exist_ok=True)  # moving it away is how a user begins a new network
    write_atomic(run.checkpoint(checkpoint.progress.step), encode_checkpoint(checkpoint))
    for old in _checkpoint_paths(run)[:-keep]:
        old.unlink()


def encode_checkpoint(checkpoint: Checkpoint) -> bytes:
    """The bytes of a checkpoint's file, a NumPy archive of plain arrays."""
    arrays: dict[str, Any] = {
        "progress": np.frombuffer(msgspec.json.encode(checkpoint.progress), np.uint8),
        **{f"weights/{name}": array for name, array in checkpoint.weights.items()},
        **{f"moments/{name}": array for name, array in checkpoint.moments.items()},
        **{f"averages/{name}": array for name, array in checkpoint.averages.items()},
    }
    if checkpoint.graph:
        arrays["graph"] = np.frombuffer(checkpoint.graph, np.uint8)
    archive = io.BytesIO()
    np.savez(archive, checksum=_checksum(arrays), **arrays)
    return archive.getvalue()


def load_checkpoint(run: RunFolder) -> Checkpoint | None:
    """The newest that is whole. Damaged ones are renamed, so that retention ignores them."""
    for path in reversed(_checkpoint_paths(run)):
        data = path.read_bytes()  # a file that cannot be read is not thereby damaged
        try:
            return decode_checkpoint(data, path)
        except KifumillError:
            raise
        except Exception as error:  # zipfile and NumPy fail on damage in many ways
            aside = path.replace(path.with_suffix(".damaged"))
            log.warning("%s is damaged (%s): kept as %s and not used", path, error, aside.name)
    return None


def check_network(run: RunFolder, checkpoint: Checkpoint, config: Config) -> None:
    """Raise unless the config can go on with the checkpoint's network, which may have grown."""
    saved, network = checkpoint.progress.network, config.network
    if checkpoint.graph:
        check_foreign_network(config)
    if checkpoint.progress.started_from:
        return  # its sizes came from the model
    if [saved.blocks, saved.channels] in [stage[1:] for stage in network.growth]:
        network = msgspec.structs.replace(
            network, blocks=saved.blocks, channels=saved.channels, growth=[]
        )
    needed = [
        f"network.{key} = {str(value).lower()}"
        for key, value in msgspec.structs.asdict(saved).items()
        if key not in ("seed", "first_model", "growth") and value != getattr(network, key)
    ]
    if needed:
        raise KifumillError(
            f"this run's network has {' and '.join(needed)}: set that "
            "(network.growth can then enlarge it), "
            f"or move {run.checkpoints} away to learn a new one from the same games"
        )


def check_foreign_network(config: Config) -> None:
    """Raise unless the config suits a network that only its own graph describes."""
    if config.learner.framework(foreign=True) != "torch":
        raise KifumillError(
            'only PyTorch can train another program\'s network: set learner.backend = "torch"'
        )
    if config.network.growth:
        raise KifumillError("another program's network cannot grow: leave out network.growth")


def _checkpoint_paths(run: RunFolder) -> list[Path]:
    paths = (path for path in run.checkpoints.glob("*.npz") if path.stem.isdecimal())
    return sorted(paths, key=lambda path: int(path.stem))


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    """A zip file's own CRCs miss damage to its directory, which can hide whole members."""
    checksum = 0
    for name, array in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} {array.dtype} {array.shape}".encode(), checksum)
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum


def decode_checkpoint(data: bytes, path: object) -> Checkpoint:
    """`path` is for the KifumillError over a newer format. Damage raises any other error."""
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
    graph = arrays["graph"].tobytes() if "graph" in arrays else b""
    weights, moments, averages = groups
    return Checkpoint(msgspec.convert(progress, Progress), weights, moments, averages, graph)
