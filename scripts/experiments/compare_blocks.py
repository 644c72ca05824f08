"""Attention against the residual network, at equal arithmetic and on the same teacher positions.

python -m scripts.experiments.compare_blocks train.hcpe3 held-out.hcpe3

For each size and seed, `kifumill train` trains the residual network of that size, and the attention
network that costs the same for a position. Both are measured on the held-out file, and then play
each other at equal simulations. After a stop, the same command goes on from what --dir holds.
"""

import argparse
import itertools
import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from kifumill.bench.peak import flops_a_position
from kifumill_core.config import Config
from kifumill_core.config.learning import NetworkSettings
from kifumill_core.config.loading import load_config
from kifumill_core.network.encoded import Encoded
from kifumill_core.replay.samples import encode_in_order
from kifumill_core.replay.teacher_files import open_teacher_files
from kifumill_core.run.folder import RunFolder
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.files import file_sha256, write_atomic
from kifumill_core.system.signals import INTERRUPTED
from scripts.experiments.trials import KIFUMILL, in_words, match
from trainer.backends.protocol import no_losses
from trainer.backends.registry import open_backend
from trainer.learner.checkpoints import load_checkpoint
from trainer.learner.validation import mean_losses

EQUAL_WITHIN = 0.05
"""Networks whose arithmetic differs by no more than this share count as equal."""
HALVINGS = 4
"""Of the learning rate, over the steps of a training."""
BLOCKS_AT_ONCE = 64


def residual_of(size: str) -> NetworkSettings:
    """From BLOCKSxCHANNELS."""
    if not (found := re.fullmatch(r"(\d+)x(\d+)", size)):
        raise KifumillError(f"--sizes {size}: give blocks and channels, as in 4x64")
    return load_config(None, [f"network.blocks={found[1]}", f"network.channels={found[2]}"]).network


def equal_attention(residual: NetworkSettings) -> NetworkSettings:
    """The nearest in shape of those that cost the same, or failing that the nearest in cost."""
    cost = flops_a_position(residual)

    def distance(network: NetworkSettings) -> tuple[float, int, int]:
        return (
            max(abs(flops_a_position(network) / cost - 1), EQUAL_WITHIN),
            abs(network.channels - residual.channels),
            abs(network.blocks - residual.blocks),
        )

    depths = range(residual.blocks, 2 * residual.blocks + 1)
    widths = range(max(4, residual.channels // 2 * 2 - 16), residual.channels + 17, 2)
    shapes = itertools.product(depths, widths)
    networks = (NetworkSettings(block="attention", blocks=b, channels=c) for b, c in shapes)
    return min(networks, key=distance)


def hold_to_plan(options: argparse.Namespace) -> None:
    """Refuse a folder whose results came from other files or settings."""
    plan = {name: getattr(options, name) for name in ("steps", "set")}
    plan |= {name: file_sha256(getattr(options, name)) for name in ("training", "held_out")}
    if plan["training"] == plan["held_out"]:
        raise KifumillError("the held-out file is the training file: give one of other games")
    path = options.dir / "plan.json"
    if not path.exists():
        options.dir.mkdir(parents=True, exist_ok=True)
        write_atomic(path, json.dumps(plan).encode())
    stored = json.loads(path.read_bytes())
    if changed := [name for name in plan if plan[name] != stored.get(name)]:
        raise KifumillError(f"{path} has another {changed[0]}: give that again, or another --dir")


def held_out_minibatches(path: Path, config: Config) -> Iterator[Encoded]:
    """Every position of the file, with the targets that training would give it."""
    for file in open_teacher_files([path]):
        for start in range(0, file.blocks, BLOCKS_AT_ONCE):
            blocks = np.arange(start, min(start + BLOCKS_AT_ONCE, file.blocks))
            samples = file.read(blocks, config.learner.value_horizon)
            yield from encode_in_order(samples, config.learner.batch_size)
        file.report_faults()


def train(run: RunFolder, settings: list[str], options: argparse.Namespace) -> None:
    """Take the steps that the run still lacks."""
    if (steps := options.steps - run.saved_step()) > 0:
        command = [*KIFUMILL, "train", f"--dir={run.path}", f"--data={options.training}"]
        command += [f"--steps={steps}", f"--gpus={options.gpu}"]
        command += [f"--set={each}" for each in settings]
        training = subprocess.Popen(command, stdout=sys.stderr)
        try:
            training.wait()
        finally:  # Ctrl-C reaches it too, and it needs a moment to save its checkpoint
            status = training.wait()
        if status:
            raise KifumillError(f"training {run.path} ended with status {status}")


def measure(run: RunFolder, config: Config, options: argparse.Namespace) -> dict[str, float]:
    """The held-out losses of the run's last weights, which it also writes as `final.onnx`."""
    checkpoint, backend = load_checkpoint(run), open_backend(config.learner, options.gpu)
    if checkpoint is None or checkpoint.progress.step != options.steps:
        raise KifumillError(f"{run.path} has no sound checkpoint of its last step: start again")
    backend.restore(checkpoint.state())
    write_atomic(run.path / "final.onnx", backend.export(checkpoint.averages))
    minibatches, sums = held_out_minibatches(options.held_out, config), no_losses()
    while some := list(itertools.islice(minibatches, BLOCKS_AT_ONCE)):
        sums += backend.measure(checkpoint.averages, some)
    losses, divergences = mean_losses(sums), checkpoint.progress.divergences
    return {"policy": losses.policy, "value": losses.value, "divergences": divergences}


def trained(network: NetworkSettings, seed: int, folder: Path, options: argparse.Namespace) -> Path:
    """Train and measure one network, unless that is done, and print its line. Gives its model."""
    settings = ["learner.held_out=0", f"learner.halving_steps={-(-options.steps // HALVINGS)}"]
    settings += [*options.set, f"network.seed={seed}"]
    settings += [
        f"network.{key}={getattr(network, key)}" for key in ("block", "blocks", "channels")
    ]
    config, run = load_config(None, settings), RunFolder.create(folder / network.block)
    if not (result := run.path / "held-out.json").exists():
        train(run, settings, options)
        write_atomic(result, json.dumps(measure(run, config, options)).encode())
    found: dict[str, Any] = json.loads(result.read_bytes())
    print(
        f"  {network.block:9} {network.blocks}x{network.channels}, "
        f"{flops_a_position(config.network) / 1e6:,.1f} MFLOP: "
        f"held-out policy {found['policy']:.4f}, value {found['value']:.4f}"
        + f", {found['divergences']} divergences"
        * bool(found["divergences"]),
        flush=True,
    )
    return run.path / "final.onnx"


def compare(options: argparse.Namespace) -> None:
    sizes = {size: residual_of(size) for size in options.sizes}
    load_config(None, options.set)  # a faulty setting is refused before it enters the plan
    open_teacher_files([options.training, options.held_out])
    hold_to_plan(options)
    for (size, network), seed in itertools.product(sizes.items(), range(options.seeds)):
        print(f"{size}, seed {seed}", flush=True)
        folder = options.dir / f"{size}-seed{seed}"
        residual = trained(network, seed, folder, options)
        attention = trained(equal_attention(network), seed, folder, options)
        games, simulations = options.games, options.simulations
        saved = folder / f"match-{games}-games-{simulations}-simulations"
        alike = f"--gpu={options.gpu}", "--set=evaluator.precision=fp32"
        result = match(attention, residual, saved, games, simulations, *alike)
        print(f"  attention against residual: {in_words(result)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("training", type=Path, help="hcpe, hcpe3 or PSV")
    parser.add_argument("held_out", type=Path, help="the same, from other games")
    parser.add_argument("--dir", type=Path, default=Path("runs/blocks"))
    parser.add_argument("--sizes", nargs="+", default=["2x32", "4x64"], help="of the residual nets")
    parser.add_argument("--seeds", type=int, default=2, help="how many")
    parser.add_argument("--steps", type=int, default=8000, help="of 128 samples, by default")
    parser.add_argument("--games", type=int, default=400, help="in each match")
    parser.add_argument("--simulations", type=int, default=16)
    parser.add_argument("--gpu", type=int, default=-1)
    parser.add_argument("--set", action="append", default=[], metavar="SECTION.KEY=VALUE")
    try:
        compare(parser.parse_args())
    except (KifumillError, subprocess.CalledProcessError) as error:
        parser.exit(2, f"{error}\n")
    except KeyboardInterrupt:
        parser.exit(INTERRUPTED, "stopped: the same command goes on from here\n")


if __name__ == "__main__":
    main()
