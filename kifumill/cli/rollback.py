"""`kifumill rollback`."""

from typing import Annotated

import typer

from kifumill.cli.options import RunArgument

commands = typer.Typer()


@commands.command()
def rollback(
    run: RunArgument,
    generation: Annotated[
        int,
        typer.Argument(metavar="GENERATION", min=0, help="The number of a model in RUN/models."),
    ],
) -> None:
    """Take the workers and the learner back to an earlier model. Nothing is deleted."""
    from kifumill_core.network.onnx.graph import ForeignModelError, from_onnx
    from kifumill_core.run.folder import RunFolder
    from kifumill_core.run.lock_check import check_locks
    from kifumill_core.run.rollbacks import left_behind, roll_back
    from trainer.backends.module_models import state_dict_in

    folder = RunFolder.open(run)
    check_locks(folder)
    restored = roll_back(folder, generation)
    print(f"Model {generation} is the newest again, as model {restored}: workers play with it.")
    try:
        if state_dict_in(model := folder.model(restored).read_bytes()) is None:
            from_onnx(model)
        print("The learner goes on from it, now or at its next start.")
    except ForeignModelError:
        print(
            "It is another program's network. A learner that trains such a one goes on from it. "
            "Any other keeps its weights, and must beat it in a match."
        )
    print(f"The models from {generation} on are pinned by .keep files in {folder.models}.")
    if (kept := left_behind(folder, restored)).exists():
        print(f"The learner's checkpoints until now are kept in {kept}.")
