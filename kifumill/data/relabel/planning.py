"""From a user's files to the outputs that are to be made, and a part's share of their pieces."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from kifumill.data.relabel.outputs import SIDE_FILE_ENDING, Output, Piece
from kifumill.data.relabel.recipe import Recipe
from kifumill.data.stamps import Origin, shown
from kifumill_core.formats.packing.archives import is_packed
from kifumill_core.formats.packing.folders import describe_kinds, files_under
from kifumill_core.formats.teacher.files import teacher_members
from kifumill_core.formats.teacher.table import LABELLED_FORMATS
from kifumill_core.system.errors import KifumillError

PIECE_EVALUATIONS = 1 << 22
"""About how much work a piece is: under a minute on a GPU."""
LEAST_PIECE_RECORDS = 1 << 15
"""A multiple of this many records is whole pages, so no two nodes ever write to the same page."""

log = logging.getLogger(__name__)


class Input(NamedTuple):
    """A file to be relabelled, or one member of an archive. The fields are as in an `Output`."""

    path: Path
    member: int
    label: str
    name: Path
    """In the output folder, before any change of format."""


def find_inputs(paths: Sequence[Path], out: Path) -> list[Input]:
    """In an order that is the same for every part. Refuses a file that is not what its name says.

    A file in a folder keeps its place below that folder, and `x.zip/a.psv` becomes `x/a.psv`.
    """
    files = []
    for path in paths:
        files += _files_under(path, out) if path.is_dir() else [(path, Path(path.name))]
    inputs = []
    for path, place in sorted(files, key=lambda file: (_unpacked(file[1]), file[1])):
        for number, member, *_ in teacher_members(path, LABELLED_FORMATS):
            inside = Path(member.label.removeprefix(shown(path))).parts
            # An archive must not name a place outside the output folder.
            steps = (_unpacked(Path(step)) for step in inside if step.strip("/."))
            inputs.append(Input(path, number, member.label, _unpacked(place).joinpath(*steps)))
    return inputs


def _unpacked(name: Path) -> Path:
    """Without the endings of compression and archives."""
    return _unpacked(name.with_suffix("")) if is_packed(name) else name


def _files_under(folder: Path, out: Path) -> list[tuple[Path, Path]]:
    """If `out` lies inside the folder, what is in it is no input."""
    others = Counter[str]()
    places = [path.relative_to(folder) for path in files_under(folder, LABELLED_FORMATS, others)]
    if others:
        log.info("%s also holds files that are passed over: %s", folder, describe_kinds(others))
    inside, out = folder.resolve(), out.resolve()
    return [
        (folder / place, place)
        for place in places
        if out not in [inside / above for above in place.parents[:-1]]
    ]


def plan_outputs(inputs: Sequence[Input], out: Path, recipe: Recipe) -> list[Output]:
    """One for each input, however often that was named."""
    outputs: dict[Path, Output] = {}
    sources = {each.path.resolve() for each in inputs}
    for path, member, label, name in inputs:
        extension = name.suffix.lower()
        if recipe.writes_policy and extension != ".hcpe3":
            name = name.with_suffix(".hcpe3")
        if recipe.writes_side_file:
            name = name.with_name(name.name + SIDE_FILE_ENDING)
        if (out / name).resolve() in sources:
            raise KifumillError(f"{shown(out / name)} is an input: give another --out")
        if (twin := outputs.get(name)) and not (
            twin.source.samefile(path) and twin.member == member
        ):
            raise KifumillError(
                f"{twin.label} and {label} would both become {shown(out / name)}: rename one, or "
                "relabel it into another folder"
            )
        size = 0 if is_packed(path) else LABELLED_FORMATS[extension].record_bytes
        names = os.fsencode(path), os.fsencode(out), os.fsencode(name)
        piece = size * _piece_records(recipe)
        outputs[name] = Output(*names, member, label, extension, Origin.of(path), recipe, piece)
    return list(outputs.values())


def _piece_records(recipe: Recipe) -> int:
    if recipe.engine is not None:
        return LEAST_PIECE_RECORDS
    return max(LEAST_PIECE_RECORDS, PIECE_EVALUATIONS >> recipe.simulations.bit_length())


def share_of(
    outputs: Sequence[Output], part: int, parts: int
) -> Iterator[tuple[Output, list[Piece]]]:
    """The pieces of all the outputs go to the parts in turn. Outputs with none are left out."""
    before = 0
    for output in outputs:
        pieces = output.pieces()
        if share := pieces[(part - before) % parts :: parts]:
            yield output, share
        before += len(pieces)
