"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

ConfigFile = Annotated[
    Path | None,
    typer.Argument(metavar="[CONFIG]", help="A TOML config. Default: the built-in one for a CPU."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="SECTION.KEY=VALUE", help="Override a setting. May be repeated."),
]
RunDir = Annotated[Path, typer.Option("--dir", metavar="RUN", help="The run's folder.")]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="The run's folder.")]
Gpu = Annotated[
    int, typer.Option("--gpu", metavar="ID", min=-1, help="A visible GPU's index; -1 is the CPU.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
