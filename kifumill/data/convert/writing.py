"""Writing a conversion's blocks to its draft, and giving the draft its name."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np

from kifumill.data.exports.game_folders import write_apart
from kifumill.data.positions.blocks import Block
from kifumill.data.positions.kinds import KINDS
from kifumill.data.positions.losses import count_losses
from kifumill.data.positions.text_games import WRITTEN_TEXTS, text_records
from kifumill_core.formats.teacher.plies import ONE_MOVE_GAMES, Flags, Plies, to_hcpe3, to_records
from kifumill_core.formats.teacher.scale_marks import set_scale
from kifumill_core.system.files import sync_folder

TARGETS = {
    extension: kind
    for extension, kind in KINDS.items()
    if extension in WRITTEN_TEXTS or (kind.binary and kind.binary.writer)
}
"""The formats that are written, by extension."""
FOLDER_FORMATS = (".kif", ".kifu")
"""These hold one game to a file. In the draft, a line with a NUL byte ends each game."""
_GAME_END = b"\0\n"


def append_block(
    file: BinaryIO, block: Block, kept: Flags, extension: str, counts: Counter[str]
) -> None:
    """Write the kept positions, and count them and their losses."""
    target = TARGETS[extension]
    counts["written"] += int(np.count_nonzero(kept))
    if not kept.any():
        return
    if target.single and (records := block.records_as(target.single)) is not None:
        file.write(target.single.rows(records).compress(kept, axis=0).data)
        return
    plies = block.plies.only(kept)
    count_losses(block, plies, target, counts)
    append_plies(file, plies, extension, block.source.path.name, counts)


def append_plies(
    file: BinaryIO, plies: Plies, extension: str, name: str, counts: Counter[str]
) -> None:
    """The positions must have the format's packing. The rest is as for `text_records`."""
    target = TARGETS[extension]
    if target.single:
        file.write(target.single.rows(to_records(target.single, plies)).data)
    elif target.binary:
        records = to_records(ONE_MOVE_GAMES, plies)
        file.write(to_hcpe3(records, plies.visits, plies.begins_game).data)
    else:
        for record in text_records(plies, extension, name, counts):
            before = b"/\n" if extension == ".csa" and file.tell() else b""
            file.write(before + record + (_GAME_END if extension in FOLDER_FORMATS else b""))


def publish(draft: Path, out: Path, inputs: Sequence[Path], mark: float | None) -> None:
    """A folder of games replaces only one that was made of the same `inputs`, and has no mark."""
    if out.suffix.lower() in FOLDER_FORMATS:
        made_of = ascii([path.resolve() for path in inputs])
        write_apart(out, _games_in(draft), hashlib.sha256(made_of.encode()).hexdigest()[:32])
    else:
        draft.replace(out)
        sync_folder(out.parent)
    set_scale(out, None if out.is_dir() else mark)


def _games_in(draft: Path) -> Iterator[bytes]:
    with draft.open("rb") as file:
        lines: list[bytes] = []
        for line in file:
            if line == _GAME_END:
                yield b"".join(lines)
                lines = []
            else:
                lines.append(line)
