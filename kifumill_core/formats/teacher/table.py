"""The one table of teacher formats. A format that is listed here works in every command."""

from kifumill_core.formats.scores import SCALE
from kifumill_core.formats.teacher import hcpe3, pack, positions
from kifumill_core.formats.teacher.base import TeacherFormat
from kifumill_core.formats.teacher.records import PositionFormat

_ALL = (
    hcpe3.HCPE3_FORMAT,
    positions.HCPE_FORMAT,
    positions.PSV_FORMAT,
    positions.HCP_FORMAT,
    pack.PACK_FORMAT,
)

FORMATS: dict[str, TeacherFormat] = {name: each for each in _ALL for name in each.extensions}
"""By extension, in lower case."""
LABELLED_FORMATS = {name: each for name, each in FORMATS.items() if each.has_labels}
"""Those that can be imported, relabelled, learned from and tested on."""
POSITION_FORMATS = {
    name: each for name, each in FORMATS.items() if isinstance(each, PositionFormat)
}
"""Those whose records have one size, and hold one position each."""


def default_scale(extension: str | None) -> float:
    """The customary score scale of a format, which is named as in `.psv`. Text has dlshogi's."""
    return FORMATS[extension].scale if extension in FORMATS else SCALE
