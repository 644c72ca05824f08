"""Fills the kernel cache, so that no later command waits for the compiler."""

from generator import selfplay
from generator.evaluators.loading import open_evaluator
from kifumill.convert import screening
from kifumill_core.config import Config
from kifumill_core.network import sparse_product
from kifumill_core.network.initial import random_model


def compile_all_kernels() -> None:
    selfplay.compile_kernels()
    screening.compile_kernels()
    sparse_product.compile_kernels()
    defaults = Config()
    open_evaluator(random_model(defaults.network, seed=0), defaults.evaluator, -1, batch_size=1)
