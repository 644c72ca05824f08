"""Fills the kernel cache, so that no later command waits for the compiler."""

import numpy as np

from generator.evaluators.host import Buffers
from generator.evaluators.registry import open_evaluator
from generator.evaluators.standin import StandIn
from generator.matches.model_match import play_match
from generator.selfplay.loop import compile_kernels
from kifumill.data.relabel import compiling as relabel
from kifumill.data.shuffle import job as shuffle
from kifumill.usi.search import UsiSearch
from kifumill_core.config import Config
from kifumill_core.config.evaluator import EvaluatorSettings
from kifumill_core.config.play import SelfPlaySettings
from kifumill_core.cpu import compiling as cpu
from kifumill_core.formats import screening
from kifumill_core.model.initial import random_model
from kifumill_core.replay import teacher_files
from kifumill_core.shogi.history import game_histories
from kifumill_core.shogi.leaves import new_leaves


def compile_searches() -> None:
    """The kernels of the rules, of self-play's search and of the USI engine's."""
    compile_kernels()
    UsiSearch(StandIn(), Config(), batch_size=1, size=1 << 20).load_kernels()


def compile_all_kernels() -> None:
    """Fill the kernel cache, so that no command has to compile on its first use."""
    compile_searches()
    play_match(StandIn(), StandIn(), Config(selfplay=SelfPlaySettings(max_plies=6)), 1, 0)
    game_histories(np.zeros(0, np.uint16), [])
    teacher_files.compile_kernels()
    screening.compile_kernels()
    cpu.compile_kernels()
    shuffle.compile_kernels()
    relabel.compile_kernels()
    defaults = Config()
    for evaluator in (defaults.evaluator, EvaluatorSettings(backend="onnxruntime")):
        open_evaluator(random_model(defaults.network, seed=0), evaluator, -1, batch_size=1)
    buffers, leaves = Buffers(1, np.zeros, reads_history=False), new_leaves(1)
    buffers.put_questions(leaves, 0, 1)
    buffers.take_answers(leaves, 0, 1)
