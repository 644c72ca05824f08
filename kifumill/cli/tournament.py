"""`tournament`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from kifumill.cli.match_options import (
    GAMES,
    SIDES,
    EngineProcesses,
    MatchOpenings,
    MoveSeconds,
    RandomPlies,
    Seed,
    Simulations,
    number,
)
from kifumill.cli.options import AsJson, ConfigOption, EachGpu, gpu_list, parse_gpus
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.signals import (
    INTERRUPTED,
    exit_on_signals,
    interrupt_on_signals,
    stop_on_signals,
)

commands = typer.Typer()

_MOST_GAMES = 20_000
"""Two for each opening that `load_openings` takes from a large book."""


def _for_players(flag: str, value: str, description: str) -> Any:
    whose = "With N: it is for the Nth player alone. May be repeated."
    return typer.Option(flag, metavar=f"[N:]{value}", help=f"{description} {whose}")


@commands.command()
def tournament(
    players: Annotated[list[str], typer.Argument(metavar="A B C...", help=f"Each: {SIDES}")],
    games: Annotated[
        int | None,
        number(
            f"Games between each two players. Default: {GAMES}, or as before in --save.",
            most=_MOST_GAMES,
        ),
    ] = None,
    simulations: Simulations = None,
    openings: MatchOpenings = None,
    random_plies: RandomPlies = None,
    seed: Seed = None,
    save: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="For the games. A tournament that is there goes on, also with other players. "
            "Default: runs/tournament-TIME-ID.",
        ),
    ] = None,
    gpus: Annotated[
        str | None, typer.Option(metavar="IDS", help="A match on each, as in 0,1. -1: the CPU.")
    ] = None,
    gpu: EachGpu = None,
    config_file: ConfigOption = None,
    overrides: Annotated[
        list[str] | None, _for_players("--set", "SECTION.KEY=VALUE", "Override a setting.")
    ] = None,
    options: Annotated[
        list[str] | None, _for_players("--option", "NAME=VALUE", "An option of the usi: engines.")
    ] = None,
    limits: Annotated[
        list[str] | None, _for_players("--go", "LIMIT", "Their limit, as in 'nodes 1000'.")
    ] = None,
    engine_processes: EngineProcesses = 1,
    move_seconds: MoveSeconds = 60,
    as_json: AsJson = False,
) -> None:
    """Play a round robin, and give a cross table and every player's Elo."""
    exit_on_signals(INTERRUPTED)
    devices = parse_gpus(gpu_list(gpus, gpu))
    from generator.matches.openings import RANDOM_PLIES
    from kifumill.tournament.entries import read_entries
    from kifumill.tournament.job import Request, open_tournament
    from kifumill.tournament.playing import play_round_robin
    from kifumill.tournament.summary import describe, summarise
    from kifumill_core.system.logs import start_logging
    from kifumill_core.system.progress import progress_bar

    settings = [*(overrides or ()), *([f"search.simulations={simulations}"] if simulations else ())]
    config, entries = read_entries(players, config_file, settings, limits or (), options or ())
    request = Request(
        entries=entries,
        config=config,
        games=games,
        usual_games=GAMES,
        seed=seed,
        folder=save,
        openings=openings,
        random_plies=(0 if openings else RANDOM_PLIES) if random_plies is None else random_plies,
        gpus=devices,
        engine_processes=engine_processes,
        move_seconds=move_seconds,
    )
    interrupt_on_signals()  # so that a stop while the players are checked leaves nothing behind
    with progress_bar("Playing the tournament") as show:
        start_logging()
        with open_tournament(request) as opened:
            stop = stop_on_signals()
            summary = summarise(opened, play_round_robin(opened, stop, show))
    print(json.dumps(summary) if as_json else describe(summary))
    if stop.is_set() and summary["unplayed"]:
        raise typer.Exit(INTERRUPTED)
    if summary["faults"]:
        raise KifumillError(
            f"{summary['faults'][0]}. Put that right or leave the player out, "
            f"and go on with --save {summary['saved']}"
        )
