"""`arena`, `rate` and `usi`."""

import json
import secrets
import sys
import time
from pathlib import Path
from typing import Annotated

import msgspec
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
from kifumill.cli.options import AsJson, ConfigFile, Gpu, Overrides, RunArgument
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.signals import INTERRUPTED, exit_on_signals, stop_on_signals

commands = typer.Typer()

_MOST_SPRT_GAMES = 10_000
SideOverrides = Annotated[
    list[str] | None, typer.Option(metavar="SECTION.KEY=VALUE", help="--set for one side.")
]
EngineOptions = Annotated[
    list[str] | None, typer.Option(metavar="NAME=VALUE", help="A USI option of that engine.")
]
Go = Annotated[str, typer.Option(metavar="LIMIT", help="That engine's limit, as in 'nodes 1000'.")]


@commands.command(context_settings={"allow_extra_args": True})
def arena(
    context: typer.Context,
    a: Annotated[str, typer.Argument(metavar="A", help=SIDES)],
    b: Annotated[str, typer.Argument(metavar="B", help="Its opponent, likewise.")],
    config_file: ConfigFile = None,
    games: Annotated[
        int | None,
        number(
            f"Games to play, in pairs with colours swapped. Default: {GAMES}, "
            f"or with --sprt at most {_MOST_SPRT_GAMES:,}.",
            most=10**6,
        ),
    ] = None,
    sprt: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="ELO0 ELO1", help="Stop once it is clear which of these A's Elo is."),
    ] = None,
    alpha: Annotated[
        float, typer.Option(metavar="P", help="--sprt's chance of accepting ELO1 if ELO0 is true.")
    ] = 0.05,
    beta: Annotated[
        float, typer.Option(metavar="P", help="--sprt's chance of accepting ELO0 if ELO1 is true.")
    ] = 0.05,
    simulations: Simulations = None,
    openings: MatchOpenings = None,
    random_plies: RandomPlies = None,
    seed: Seed = None,
    save: Annotated[
        Path | None, typer.Option(metavar="DIR", help="For the games. Default: runs/arena-TIME-ID.")
    ] = None,
    gpu: Gpu = -1,
    overrides: Overrides = None,
    set_a: SideOverrides = None,
    set_b: SideOverrides = None,
    option_a: EngineOptions = None,
    option_b: EngineOptions = None,
    go_a: Go = "",
    go_b: Go = "",
    engine_processes: EngineProcesses = 1,
    move_seconds: MoveSeconds = 60,
    as_json: AsJson = False,
) -> None:
    """Play a match, and give A's score and Elo."""
    exit_on_signals(INTERRUPTED)
    from generator.matches.openings import RANDOM_PLIES
    from kifumill.arena.contest import Contest, new_match_folder, play_contest
    from kifumill.arena.sides import find_side, looks_like_side
    from kifumill.arena.sprt import Sprt, SprtTally
    from kifumill.arena.summary import describe, summarise, was_interrupted
    from kifumill_core.config.loading import load_config
    from kifumill_core.formats.books.openings import match_openings
    from kifumill_core.system.logs import start_logging

    if context.args or (config_file and looks_like_side(str(config_file))):
        raise KifumillError("arena plays two sides: for three or more, use `kifumill tournament`")
    start_logging()
    tally = SprtTally(Sprt(*sprt, alpha, beta)) if sprt else None
    games = games or (_MOST_SPRT_GAMES if sprt else GAMES)
    shared = [*(overrides or ()), *([f"search.simulations={simulations}"] if simulations else ())]
    seed = secrets.randbits(32) if seed is None else seed
    config = load_config(config_file, shared)
    contest = Contest(
        a=find_side(a, load_config(config_file, shared + (set_a or [])), go_a, option_a or ()),
        b=find_side(b, load_config(config_file, shared + (set_b or [])), go_b, option_b or ()),
        config=config,
        games=games,
        seed=seed,
        folder=save or new_match_folder("arena"),
        book=match_openings(openings, (games + 1) // 2, seed, config.selfplay) if openings else (),
        random_plies=(0 if openings else RANDOM_PLIES) if random_plies is None else random_plies,
        gpu=gpu,
        engine_processes=engine_processes,
        move_seconds=move_seconds,
    )
    began = time.monotonic()
    ended = play_contest(contest, stop_on_signals(), tally)
    summary = summarise(contest, ended, time.monotonic() - began, tally)
    print(json.dumps(summary) if as_json else describe(summary))
    if was_interrupted(summary):
        raise typer.Exit(INTERRUPTED)
    if not summary["games"]:
        raise KifumillError("every game was discarded: check the engine's limit and --move-seconds")


@commands.command()
def rate(
    folder: RunArgument,
    config_file: ConfigFile = None,
    models: Annotated[int, number("Models to have rated, evenly spaced up to the newest.")] = 10,
    gpu: Gpu = -1,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Rate a run's models against its earlier ones, and print its Elo curve."""
    from kifumill.ratings.rater import rate_run
    from kifumill_core.config.loading import load_config
    from kifumill_core.run.folder import RunFolder
    from kifumill_core.run.ratings import read_history
    from kifumill_core.system.logs import start_logging

    start_logging()
    run, stop = RunFolder.open(folder), stop_on_signals()
    rate_run(run, load_config(config_file, overrides), gpu, models, stop)
    history = read_history(run)
    if as_json:
        curve = {"ratings": history.ratings, "doublings": history.doublings, "zero": history.zero}
        print(msgspec.json.encode(curve).decode())
    else:
        print("model     Elo      95% interval   games")
        for each in history.ratings:
            interval = f"{each.low:+7.0f} to {each.high:+6.0f}"
            print(f"{each.generation:5} {each.elo:+7.0f} {interval} {each.games:7}")
        if history.zero:
            print(f"{history.zero} has 0 Elo")
        if history.doublings:
            print(history.doublings[-1])
    if stop.is_set():
        raise typer.Exit(INTERRUPTED)


@commands.command()
def usi(
    model: Annotated[
        Path, typer.Option(metavar="M.onnx", help="A model, or a run folder for its latest.")
    ],
    config_file: ConfigFile = None,
    book: Annotated[
        Path | None, typer.Option(metavar="BOOK.db", help="Play from this YaneuraOu book.")
    ] = None,
    gpu: Gpu = -1,
    overrides: Overrides = None,
) -> None:
    """Be a USI engine, for a GUI or a match runner."""
    exit_on_signals()
    from kifumill.usi.session import Session, read_commands, write_line
    from kifumill_core.config.loading import load_config

    if not model.exists():
        raise KifumillError(f"{model} does not exist: give an ONNX file or a run folder")
    if book and not book.is_file():
        raise KifumillError(f"{book} is no file: give a book in YaneuraOu's .db format")
    session = Session(model, load_config(config_file, overrides), gpu, write_line, book)
    session.serve(read_commands(sys.stdin.buffer))
