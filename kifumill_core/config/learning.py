"""The network and how it learns."""

import math
from typing import Annotated, Literal, Self

import msgspec

from kifumill_core.config.section import Section, doc
from kifumill_core.system.errors import KifumillError

SHARED_GPU = -2
MOST_BLOCKS, MOST_CHANNELS = 80, 1024
_Stage = Annotated[list[int], msgspec.Meta(min_length=3, max_length=3)]


class NetworkSettings(Section, frozen=True, kw_only=True):
    """`[network]`: the shape and the first weights of the network."""

    block: Annotated[
        Literal["residual", "attention"],
        doc("For a new network. attention: every square also looks at all the others."),
    ] = "residual"
    blocks: Annotated[int, doc("Blocks in the trunk.", ge=1, le=MOST_BLOCKS)] = 2
    channels: Annotated[int, doc("Channels in each block.", ge=4, le=MOST_CHANNELS)] = 32
    global_pooling: Annotated[
        bool, doc("Every second block also sees the mean of each channel over the board.")
    ] = True
    value_head: Annotated[
        Literal["pooled", "flat"],
        doc("For a new network. Its value reads means over the board, or with flat each square."),
    ] = "pooled"
    history_units: Annotated[
        int,
        doc("Size of an LSTM over the last 16 moves. 0: none, as dlshogi needs.", ge=0, le=1024),
    ] = 0
    entering_king: Annotated[
        bool, doc("Also read dlshogi's 62 planes on entering kings, so that input2 has 119.")
    ] = False
    growth: Annotated[
        list[_Stage], doc("Larger sizes to grow to, each as [step, blocks, channels].")
    ] = msgspec.field(default_factory=list)
    seed: Annotated[int, doc("Seed of the first, random weights.", ge=0)] = 0
    first_model: Annotated[
        str, doc("An ONNX model to start a run with. Empty: random weights.")
    ] = ""
    module: Annotated[
        str,
        doc("Your own PyTorch network, as package.module:callable or file.py:callable."),
    ] = ""
    module_arguments: Annotated[
        list[bool | int | float | str], doc("What that class or function is called with.")
    ] = msgspec.field(default_factory=list)

    def __post_init__(self) -> None:
        self._check_module()
        before = [0, self.blocks, self.channels]
        for stage in self.growth:
            step, blocks, channels = stage
            fits = before[1] <= blocks <= MOST_BLOCKS and before[2] <= channels <= MOST_CHANNELS
            if not (fits and step > before[0]):
                raise ValueError(
                    f"growth has {stage} after {before}: as [step, blocks, channels], each must "
                    f"come later, be no smaller, and be at most {MOST_BLOCKS}x{MOST_CHANNELS}"
                )
            before = stage

    def _check_module(self) -> None:
        if not all(math.isfinite(each) for each in self.module_arguments if type(each) is float):
            raise ValueError("module_arguments has nan or inf: give finite numbers")
        if self.module and not all(self.module.rpartition(":")):
            raise ValueError(
                "module needs a colon: write package.module:callable or file.py:callable"
            )
        if self.module and self.growth:
            raise ValueError("a module cannot grow: leave out growth")

    def larger_at(self, step: int, present: Self) -> Self | None:
        """The size that `growth` asks for by this step, if it is larger than the present one."""
        sizes = [stage[1:] for stage in self.growth if stage[0] <= step]
        blocks, channels = map(max, zip([present.blocks, present.channels], *sizes, strict=True))
        larger = msgspec.structs.replace(present, blocks=blocks, channels=channels)
        return None if larger == present else larger


class LearnerSettings(Section, frozen=True, kw_only=True):
    """`[learner]`: how the network is trained and published."""

    enabled: Annotated[
        bool, doc("Off: the trainer only collects games and serves models put in RUN/inbox.")
    ] = True
    essential: Annotated[
        bool, doc("A learner that keeps dying ends the run. Off: games are still collected.")
    ] = True
    backend: Annotated[
        Literal["auto", "chainer", "torch"],
        doc("What trains the network. auto: Chainer, unless the settings need PyTorch."),
    ] = "auto"
    gpu: Annotated[
        int, doc("The learner's GPU. -1: the CPU. -2: the run's first GPU.", ge=SHARED_GPU)
    ] = SHARED_GPU
    gpus: Annotated[
        list[Annotated[int, msgspec.Meta(ge=-1, le=9999)]],
        doc("Its GPUs, in place of gpu. Several need PyTorch. [-1, -1]: two ranks on the CPU."),
    ] = msgspec.field(default_factory=list)
    rank_silence_seconds: Annotated[
        float, doc("All ranks restart when one has been silent for this long.", ge=2, le=86_400)
    ] = 60.0
    cudnn: Annotated[bool, doc("Chainer on a GPU uses cuDNN if CuPy has it. Off: Winograd.")] = True
    precision: Annotated[
        Literal["auto", "fp32", "tf32", "bf16"],
        doc("Of products. auto: fp32 on the CPU, and on a GPU tf32 in Chainer or bf16 in PyTorch."),
    ] = "auto"

    start_from: Annotated[
        str,
        doc("An ONNX model, or a module's .pt file, that a new learner goes on from. Empty: none."),
    ] = ""
    fine_tuning_rate: Annotated[
        float, doc("The highest learning rate for a network from start_from.", gt=0, le=100)
    ] = 0.0001
    fine_tuning_warmup_steps: Annotated[
        int, doc("warmup_steps for weights from a model's file, as after start_from.", ge=0)
    ] = 1000

    batch_size: Annotated[int, doc("Samples in a minibatch, over all GPUs.", ge=2, le=65_536)] = 128
    learning_rate: Annotated[float, doc("AdamW's peak learning rate.", gt=0, le=100)] = 0.008
    warmup_steps: Annotated[int, doc("Steps over which the rate climbs to its peak.", ge=0)] = 30
    halving_steps: Annotated[int, doc("Steps in which the rate then halves.", ge=1)] = 20_000
    rate_floor: Annotated[
        float, doc("The share of its peak at which the rate stops falling.", gt=0, le=1)
    ] = 0.05
    weight_decay: Annotated[
        float, doc("AdamW's decay of weight matrices, a multiple of the rate.", ge=0, le=1)
    ] = 0.02
    clip_norm: Annotated[float, doc("Gradients are cut to this L2 norm.", gt=0, le=1e6)] = 5.0
    average_steps: Annotated[
        int, doc("Models average the weights of about this many steps. 0: the last alone.", ge=0)
    ] = 200
    mirror: Annotated[bool, doc("Mirror half of the samples left to right.")] = True
    search_value_share: Annotated[
        float, doc("The search value's share of the value target, beside the result.", ge=0, le=1)
    ] = 0.8
    value_horizon: Annotated[
        float,
        doc("Plies ahead over which that search value is averaged. 0: its own.", ge=0, le=10_000),
    ] = 16
    value_weight: Annotated[
        float,
        doc("Weight of the value's and the material's losses, beside the policy's.", ge=0, le=100),
    ] = 2.0

    samples_per_position: Annotated[
        float, doc("Most samples trained on for each new position.", gt=0, le=1e6)
    ] = 4.0
    start_positions: Annotated[int, doc("Positions to wait for before the first step.", ge=1)] = 500
    min_window: Annotated[
        int, doc("The replay window holds every position until there are this many.", ge=1)
    ] = 20_000
    max_window: Annotated[
        int, doc("Most positions in the window. Each takes about 400 bytes.", ge=1, le=2**31)
    ] = 500_000
    window_exponent: Annotated[
        float, doc("The window grows as the run's positions to this power.", gt=0, le=1)
    ] = 0.65
    held_out: Annotated[float, doc("Share of games kept for validation.", ge=0, le=0.5)] = 0.05
    validation_samples: Annotated[
        int, doc("Held-out positions on which each model is measured.", ge=1, le=1_000_000)
    ] = 1024
    test_file: Annotated[
        str, doc("An hcpe, hcpe3 or PSV file on which each model's accuracy is measured.")
    ] = ""
    test_samples: Annotated[
        int, doc("Most positions of that file to use. Each takes 1.5 KB.", ge=1, le=10_000_000)
    ] = 65_536

    publish_steps: Annotated[int, doc("Steps between models early in a run.", ge=1)] = 100
    max_publish_steps: Annotated[
        int, doc("The gap between models grows, as a fifth of all steps so far, to this.", ge=1)
    ] = 500
    checkpoint_seconds: Annotated[
        float, doc("Longest time between checkpoints. Each model brings one too.", gt=0, le=86_400)
    ] = 300.0
    keep_checkpoints: Annotated[int, doc("Newest checkpoints to keep.", ge=1)] = 3
    keep_models: Annotated[
        int, doc("Newest models to keep, beside the first and pinned ones. 0: all.", ge=0)
    ] = 100
    challenge_games: Annotated[
        int, doc("Games in a match against a model that the user gave.", ge=2, le=100_000)
    ] = 40
    challenge_score: Annotated[
        float, doc("The learner's model must score above this to replace it.", ge=0.5, lt=1)
    ] = 0.55

    def __post_init__(self) -> None:
        if self.precision == "bf16" and self.backend == "chainer":
            raise ValueError('precision = "bf16" needs backend = "torch"')
        if self.gpus and min(self.gpus) < 0 <= max(self.gpus):
            raise ValueError("gpus mixes GPUs and the CPU: give one kind")
        if self.gpus and self.gpus[0] >= 0 and len(set(self.gpus)) < len(self.gpus):
            raise ValueError("gpus names a GPU twice: give each once")
        self.check_ranks(len(self.gpus) or 1)

    def framework(self, ranks: int = 1, foreign: bool = False) -> Literal["chainer", "torch"]:
        """What `backend` comes to. `foreign` says that the network is another program's."""
        if self.backend != "auto":
            return self.backend
        needs_torch = max(ranks, len(self.gpus)) > 1 or self.precision == "bf16" or foreign
        return "torch" if needs_torch else "chainer"

    def check_ranks(self, ranks: int) -> None:
        """Raise unless so many processes can learn together with these settings."""
        if ranks > 1 and self.backend == "chainer":
            raise KifumillError('several GPUs need learner.backend = "torch"')
        if self.batch_size % ranks or self.batch_size < 2 * ranks:
            raise KifumillError(
                f"learner.batch_size is shared by {ranks} ranks: "
                f"make it a multiple of {ranks}, and at least {2 * ranks}"
            )

    def device(self, first_gpu: int) -> int:
        """The learner's GPU, or the first of them. `first_gpu` is the run's."""
        if self.gpus:
            return self.gpus[0]
        return first_gpu if self.gpu == SHARED_GPU else self.gpu
