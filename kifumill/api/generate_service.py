"""The child process of `kifumill.generate`."""

from generator.generate import GenerateJob, GenerateTotals
from kifumill.api.generating import Generated, GenerateOrder
from kifumill.api.own_settings import config_for
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.process import Parent, run_service
from kifumill_core.system.signals import stop_on_signals


def _serve(parent: Parent) -> None:
    def tell(totals: GenerateTotals, done: bool = False) -> None:
        parent.send(
            (done, Generated(totals.games, totals.positions, totals.trainable, totals.repeats))
        )

    order = parent.receive(GenerateOrder)
    config = config_for("generate", order.folder, order.config, order.overrides)
    if not (order.games or order.positions or config.selfplay.opening_order == "once"):
        raise KifumillError("say how much to play: give games= or positions=")
    job = GenerateJob(config, order.folder, order.gpu, order.model)
    job.play(
        order.games, order.seed, stop_on_signals(), tell, positions=order.positions, part=order.part
    )
    if not job.totals.is_complete:
        raise KifumillError(f"a signal stopped play after {job.totals.games:,} games: call again")
    tell(job.totals, done=True)


if __name__ == "__main__":
    run_service(_serve)
