"""RUN/checkpoints/STEP.npz: all that a learner needs to go on.

A checkpoint is a NumPy archive, written atomically and read without pickle. `progress` is JSON with
the format's version; `weights/*`, `moments/*` and `averages/*` are float32; `checksum` covers all.
From format 2, `graph` holds the ONNX graph of a network that is not ours, and `baseline/*` the
weights of the model that the learner started from, if it did. From format 3, the network may be the
user's module. Its arrays then have the names and types of its `state_dict`, its `graph` is as in
`module_models`, and it always has a baseline.
"""

import io
import logging
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from kifumill_core.config import Config
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.network.weights import Weights
from kifumill_core.run.folder import RunFolder
from kifumill_core.run.models import Course, Descent
from kifumill_core.run.reports.learner import Accuracy, Losses
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import write_atomic
from kifumill_core.system.versioned_json import DamagedFileError, NewerFormatError
from trainer.backends.protocol import State
from trainer.learner.descent import check_start, shape_changes
from trainer.learner.feeds.feed import FeedState

CHECKPOINT_FORMAT = 3

log = logging.getLogger(__name__)


class LearnerProgress(msgspec.Struct, kw_only=True):
    """All that a checkpoint holds beside its arrays."""

    format: int = CHECKPOINT_FORMAT
    lineage: str
    """Drawn when a network starts to learn, or grows. Its models carry it."""
    network: NetworkSettings
    """Its present size. For a network with a graph of its own, only the seed and module count."""
    started_from: str = ""
    """The name of the user's model whose weights it began with, if any."""
    kin: str = ""
    """That file's SHA-256, while its models may follow that one with no match."""
    descent: Descent | None = None
    """How the network began. None in checkpoints of release 0.2 and earlier."""
    baseline: str = ""
    """The name of the model that held-out losses are compared with. Empty: untrained weights."""
    rollbacks: list[str] = []
    """The lineages of the rollbacks that the learner has followed."""
    began: int = 0
    """The step at which the optimiser began: 0, or when the network last grew or went back."""
    from_model: bool = False
    """Whether the optimiser began on weights from a model's file, and so warms up slowly."""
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

    @property
    def is_fine_tuning(self) -> bool:
        return bool(self.descent and self.descent.fine_tuning)

    @property
    def course(self) -> Course:
        return self.descent.course if self.descent else Course()


class Checkpoint(NamedTuple):
    """All that a learner needs to go on."""

    progress: LearnerProgress
    weights: Weights
    moments: Weights
    averages: Weights
    graph: bytes = b""
    baseline: Weights = {}  # noqa: RUF012 (a tuple's default, which nothing changes)

    def state(self) -> State:
        """What a back end restores."""
        steps = self.progress.step - self.progress.began
        return State(steps, self.weights, self.moments, self.averages, self.graph)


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
        **{f"baseline/{name}": array for name, array in checkpoint.baseline.items()},
    }
    if checkpoint.graph:
        arrays["graph"] = np.frombuffer(checkpoint.graph, np.uint8)
    archive = io.BytesIO()
    np.savez(archive, checksum=_checksum(arrays), **arrays)
    return archive.getvalue()


def load_checkpoint(run: RunFolder) -> Checkpoint | None:
    """The newest that is whole. Damaged ones are renamed, so that retention ignores them."""
    return next(filter(None, map(read_checkpoint, reversed(_checkpoint_paths(run)))), None)


def saved_network(run: RunFolder) -> NetworkSettings | None:
    """The network of the newest checkpoint that is whole, if there is one. It renames nothing."""
    for path in reversed(_checkpoint_paths(run)):
        with suppress(DamagedFileError):
            return _decode_or_find_damage(path.read_bytes(), path).progress.network
    return None


def read_checkpoint(path: Path) -> Checkpoint | None:
    """None if its bytes are damaged, and then it is renamed. Any other failure leaves it alone."""
    try:
        return _decode_or_find_damage(path.read_bytes(), path)
    except DamagedFileError as error:
        with suppress(FileNotFoundError):  # another rank has found the same
            aside = path.replace(path.with_suffix(".damaged"))
            log.warning("%s is damaged (%s): kept as %s and not used", path, error, aside.name)
        return None
    except MemoryError:
        raise KifumillError(
            f"there is too little memory to load {path}: free some, and start again"
        ) from None


def check_network(
    run: RunFolder, network: NetworkSettings, descent: Descent, is_foreign: bool, config: Config
) -> None:
    """Raise unless the config can go on with the run's network, which may have grown.

    Another starting model or another shape is refused, since it could only be ignored.
    """
    if network.module:
        raise KifumillError(
            f"this run's network is the module {network.module}: set network.module, "
            f"or move {run.checkpoints} away to learn a new one from the same games"
        )
    check_start(run, descent, config)
    if is_foreign:
        check_foreign_network(config)
    if not (needed := shape_changes(network, descent, config.network)):
        return
    fix = f"has {needed}: set that (network.growth can then enlarge it)"
    if is_foreign:
        fix = f"is another program's, and keeps its size: set {needed} again"
    start = " and --set learner.start_from=''" * bool(config.learner.start_from)
    raise KifumillError(
        f"this run's network {fix}, "
        f"or move {run.checkpoints} away{start} to learn a new one from the same games"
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


def _decode_or_find_damage(data: bytes, path: Path) -> Checkpoint:
    """zipfile and NumPy fail on damage in many ways, so the bytes decide, and not the error."""
    try:
        return decode_checkpoint(data, path)
    except KifumillError:
        raise
    except Exception as error:
        if not _is_whole(data):
            raise DamagedFileError(str(error)) from None
        if isinstance(error, MemoryError):
            raise
        raise KifumillError(
            f"{path} is whole, but could not be loaded ({error}): "
            "start again, and upgrade kifumill if a newer one wrote it"
        ) from error


def _is_whole(data: bytes) -> bool:
    """Whether it is an archive with a checkpoint's members and right CRCs. It takes no memory."""
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            has_members = {"progress.npy", "checksum.npy"} <= set(archive.namelist())
            return has_members and archive.testzip() is None
    except MemoryError:
        raise
    except Exception:  # it reads only from memory, so any other failure comes from the bytes
        return False


def decode_checkpoint(data: bytes, path: object) -> Checkpoint:
    """`path` is for the error over a newer format. Damage raises errors of many kinds."""
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        progress = msgspec.json.decode(archive["progress"].tobytes())
        if (version := progress["format"]) > CHECKPOINT_FORMAT:
            raise NewerFormatError(f"{path} has checkpoint format {version}: upgrade kifumill")
        arrays = dict(archive)
    if arrays.pop("checksum") != _checksum(arrays):
        raise DamagedFileError("its checksum does not match")
    weights, moments, averages, baseline = (
        {name.removeprefix(group): arrays[name] for name in arrays if name.startswith(group)}
        for group in ("weights/", "moments/", "averages/", "baseline/")
    )
    graph = arrays["graph"].tobytes() if "graph" in arrays else b""
    progress["network"].setdefault("value_head", "flat")  # the only kind before the setting
    progress = msgspec.convert(progress, LearnerProgress)
    return Checkpoint(progress, weights, moments, averages, graph, baseline)
