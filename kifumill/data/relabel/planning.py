"""From a user's files to the outputs that are to be made, and a part's share of their pieces."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from kifumill.data.relabel.chunks import FORMATS, Chunk
from kifumill.data.relabel.outputs import Output, Piece
from kifumill.data.relabel.recipe import Recipe
from kifumill.data.stamps import Origin, shown
from kifumill_core.formats.packing.archives import content_extension, is_packed, members
from kifumill_core.formats.packing.folders import describe_kinds, files_under
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.text import open_input

PIECE_EVALUATIONS = 1 << 22
"""About how much work a piece is: under a minute on a GPU."""
LEAST_PIECE_RECORDS = 1 << 15
"""A multiple of this many records is whole pages, so no two nodes ever write to the same page."""
_SAMPLE = 1024
_FEW = 10  # so many bad records prove nothing about a whole file

log = logging.getLogger(__name__)


def find_inputs(paths: Sequence[Path], out: Path) -> list[tuple[Path, Path]]:
    """Each input with its name in `out`. A file in a folder keeps its place below that folder."""
    found = []
    for path in paths:
        found += _files_under(path, out) if path.is_dir() else [(path, Path(path.name))]
    for path, _ in found:
        if path.exists() and not path.is_file():
            raise KifumillError(f"{shown(path)} is not a regular file: save it to one first")
        open_input(path).close()
        if (extension := content_extension(path)) is None:
            raise KifumillError(f"{shown(path)} is an archive: unpack it, and name its files")
        if extension not in FORMATS:
            raise KifumillError(
                f"{shown(path)} is not a .psv, .bin, .hcpe or .hcpe3 file: convert it with "
                "`kifumill import` and `kifumill export`"
            )
    return found


def _files_under(folder: Path, out: Path) -> list[tuple[Path, Path]]:
    """If `out` lies inside the folder, what is in it is no input."""
    others = Counter[str]()
    places = [path.relative_to(folder) for path in files_under(folder, FORMATS, others)]
    if others:
        log.info("%s also holds files that are passed over: %s", folder, describe_kinds(others))
    inside, out = folder.resolve(), out.resolve()
    return [
        (folder / place, place)
        for place in places
        if out not in [inside / above for above in place.parents[:-1]]
    ]


def plan_outputs(inputs: Sequence[tuple[Path, Path]], out: Path, recipe: Recipe) -> list[Output]:
    """In the order of their names, which is the same for every part."""
    outputs: dict[Path, Output] = {}
    sources = {path.resolve() for path, _ in inputs}
    for path, name in inputs:
        while is_packed(name):
            name = name.with_suffix("")
        extension = name.suffix.lower()
        if recipe.writes_policy and extension != ".hcpe3":
            name = name.with_suffix(".hcpe3")
        if (out / name).resolve() in sources:
            raise KifumillError(f"{shown(out / name)} is an input: give another --out")
        if name in outputs and not outputs[name].source.samefile(path):
            raise KifumillError(
                f"{shown(outputs[name].source)} and {shown(path)} would both become "
                f"{shown(out / name)}: rename one, or relabel it into another folder"
            )
        piece = 0 if is_packed(path) else _piece_records(recipe) * FORMATS[extension].record_bytes
        names = os.fsencode(path), os.fsencode(out), os.fsencode(name)
        outputs[name] = Output(*names, extension, Origin.of(path), recipe, piece)
    return [outputs[name] for name in sorted(outputs)]


def _piece_records(recipe: Recipe) -> int:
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


def check_format(output: Output) -> None:
    """Refuse an input that begins with mostly bad records, as a file of another format does."""
    for member in members(output.source):
        first = next(FORMATS[output.extension].read(member.stream, None, _SAMPLE, False), None)
        if first is None:
            return
        bad, records = (len(first.faults), first.records) if isinstance(first, Chunk) else (1, 1)
        if bad == records or bad > max(records // 2, _FEW):
            raise KifumillError(
                f"{member.label} does not begin as a {output.extension} file does "
                f"({bad:,} bad of {records:,} records): check its extension"
            )
