"""`kifumill weights`."""

from pathlib import Path
from typing import Annotated

import typer

from kifumill_core.system.errors import KifumillError

commands = typer.Typer()


@commands.command()
def weights(
    run: Annotated[
        Path, typer.Argument(metavar="RUN", help="A run, for its newest model, or one model of it.")
    ],
    out: Annotated[Path, typer.Argument(metavar="OUT.pt", help="The file to write.")],
    force: Annotated[bool, typer.Option("--force", help="Replace OUT.pt if it exists.")] = False,
) -> None:
    """Write the state_dict of a model that network.module made, under the module's own names."""
    from kifumill.data.output import draft_of, sync_file
    from kifumill_core.network.onnx.trial import read_user_model
    from kifumill_core.run.models import find_model
    from kifumill_core.system.cuda import require_torch
    from trainer.backends.module_models import state_dict_in

    if out.is_dir() or out.suffix == ".onnx":
        raise KifumillError(f"{out} is a folder or a model: name a file to write, such as mine.pt")
    if out.exists() and not force:  # it may be the very file that the run started from
        raise KifumillError(f"{out} exists: choose another name, or give --force to replace it")
    require_torch(-1)
    from trainer.backends.torch.module_files import write_state_dict

    model, challenger = find_model(run), run / "checkpoints" / "challenger.onnx"
    if (state_dict := state_dict_in(read_user_model(model)[0])) is None:
        fix = (
            f"give the learner's own, {challenger}" if challenger.exists() else "give one that was"
        )
        raise KifumillError(f"{model} was not made by a network.module: {fix}")
    with draft_of(out) as draft, draft.open("wb") as file:
        write_state_dict(file, state_dict)
        sync_file(file)
        draft.replace(out)
    print(f"Wrote the {len(state_dict):,} tensors of {model} to {out}.")
