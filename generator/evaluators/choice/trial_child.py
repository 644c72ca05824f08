"""The program in which one candidate is tried. `trial.py` starts it."""

from generator.evaluators.accuracy import sound_answers
from generator.evaluators.choice.trial import Outcome, Trial
from generator.evaluators.registry import open_evaluator
from generator.evaluators.speed import evaluation_rates
from kifumill_core.shogi.leaves import Leaves
from kifumill_core.system.process import serve

_SECONDS = 1.0


def run_trial(trial: Trial, model: bytes) -> Outcome:
    """The best round counts, since a learner may be using the GPU during the others."""
    batch = Leaves(*trial.batch)
    evaluator = open_evaluator(trial.large or model, trial.settings, trial.gpu, len(batch.values))
    rate = max(evaluation_rates(evaluator, len(batch.values), _SECONDS))
    _, logits, values = sound_answers(evaluator, batch)
    return Outcome(rate, logits, values)


if __name__ == "__main__":
    serve(Trial, run_trial)
