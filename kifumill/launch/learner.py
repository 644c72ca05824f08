"""Does a learner's job in this process: alone, or as one rank of a team."""

import os
from contextlib import ExitStack
from pathlib import Path

from kifumill.arena.gating import gating_match
from kifumill.launch.job import Job, Place
from kifumill_core.network.cpu import compiling as cpu
from kifumill_core.replay import teacher_files
from kifumill_core.run.compilers import compile_ahead
from kifumill_core.run.folder import RunFolder
from kifumill_core.shogi.compiling import use_features
from kifumill_core.system.cuda import require_torch
from kifumill_core.system.signals import stop_on_signals
from trainer.learner.feeds.files import TeacherData
from trainer.learner.running import run_learner


def learn_here(job: Job) -> bool:
    """Until its steps are taken, or a signal comes. Call it from the main thread.

    Returns whether a signal stopped it short of its steps and of offering their model.
    """
    config, team = job.config, None
    layers = [cpu.compile_kernels] if job.gpu < 0 else []
    # A signal still exits here. A learner with no set steps waits for games, so play goes first.
    compile_ahead([teacher_files.compile_kernels, *layers, use_features], one_core=not job.steps)
    with ExitStack() as stack:
        if job.place:
            config.learner.check_ranks(job.place.ranks)
            require_torch(job.gpu)
            from trainer.backends.torch.team import join_team

            _keep_to_this_machine(job.place)
            rank, ranks, address = job.place.rank, job.place.ranks, job.place.address
            silence = config.learner.rank_silence_seconds
            team = stack.enter_context(join_team(address, rank, ranks, job.gpu >= 0, silence))
        run, stop = RunFolder.open(job.folder), stop_on_signals()
        data = TeacherData(list(map(Path, job.data)), job.score_scale) if job.data else None
        match = gating_match(config, job.gpu, stop)
        run_learner(run, config, job.gpu, stop, job.steps, match, data=data, team=team)
    return job.steps is not None and stop.is_set()


def _keep_to_this_machine(place: Place) -> None:
    """Ranks do not check who connects, so those of one machine listen on loopback alone."""
    if place.address.startswith("file:"):
        for library in ("GLOO", "NCCL"):
            os.environ[f"{library}_SOCKET_IFNAME"] = "lo"
