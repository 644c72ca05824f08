"""The options that make no sense together, or for some kind of input."""

from collections.abc import Sequence

from kifumill.data.relabel.planning import Input
from kifumill.data.relabel.recipe import Recipe
from kifumill_core.formats.teacher.files import MemberFinder
from kifumill_core.formats.teacher.records import TRIAL_RECORDS
from kifumill_core.formats.teacher.table import POSITION_FORMATS
from kifumill_core.system.errors import KifumillError

LEAST_SHARE = 0.01
"""For `--expand`. It bounds a position's children, and so the memory, at a hundred."""


def check_options(recipe: Recipe) -> None:
    """Raises `KifumillError` for the first fault."""
    if recipe.expand is not None and not LEAST_SHARE <= recipe.expand < 1:
        raise KifumillError(
            f"--expand {recipe.expand:g} is no share from {LEAST_SHARE} to below 1: "
            "give 0.1 for the moves that have over 10% of the policy"
        )
    if recipe.engine is not None and recipe.simulations:
        raise KifumillError("--simulations is for a network: give an engine its limit with --go")
    if recipe.expand is not None or recipe.writes_policy:
        option = "--format hcpe3" if recipe.writes_policy else "--expand"
        if recipe.engine is not None:
            raise KifumillError(f"{option} needs a policy, and an engine has none: give a network")
        if recipe.leaves == "label":
            raise KifumillError(
                f"{option} needs each position's own policy, and --leaves label asks only about "
                "its leaf: give --leaves replace"
            )
    if recipe.writes_side_file and recipe.changes_positions:
        raise KifumillError(
            f"a side file cannot hold the new positions of {_changing_option(recipe)}: "
            "leave out --format scores"
        )


def check_inputs(recipe: Recipe, inputs: Sequence[Input]) -> None:
    """New positions and side files both need a record for each position."""
    if not (recipe.changes_positions or recipe.writes_side_file):
        return
    option = "--format scores" if recipe.writes_side_file else _changing_option(recipe)
    finder = MemberFinder()
    for path, member, label, name in inputs:
        if not (known := POSITION_FORMATS.get(name.suffix.lower())):
            raise KifumillError(
                f"{label} holds games, and {option} needs single positions: "
                "make it PSV or hcpe with `kifumill convert`"
            )
        if recipe.changes_positions and not recipe.writes_policy:
            head = finder.open(path, member).stream.read(TRIAL_RECORDS * known.record_bytes)
            if known.is_dual_label(known.whole_records(head)):
                raise KifumillError(
                    f"{label} has second scores in place of moves, and the new positions of "
                    f"{option} would have none: make it hcpe with `kifumill convert`"
                )


def _changing_option(recipe: Recipe) -> str:
    return "--leaves replace" if recipe.leaves == "replace" else "--expand"
