"""The game batch: the one format in which games are spooled, sent and stored.

It is a header and one zstd frame. The frame holds columns: a table of games, a flat array for each
per-move field, the policy entries, and the distinct texts. docs/storage.md has the layout.
Decoding trusts nothing: every size is checked against the limits before anything is allocated.
"""

import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np
import zstandard
from numpy.typing import NDArray

from kifumill_core.records.exact_column import ExactColumn
from kifumill_core.records.game import NO_MODEL, Game
from kifumill_core.records.game_columns import ENDINGS, GAME_ROW, WINNERS, GameColumns
from kifumill_core.records.single_positions import SinglePositions
from kifumill_core.records.values import Values, rescale
from kifumill_core.system.errors import KifumillError
from kifumill_core.system.versioned_json import NewerFormatError

GAME_BATCH_FORMAT = 2
"""The version that is written. Version 1, which has no exact scores, is still read."""
MAX_GAMES = 4096
MAX_RAW_BYTES = 8 << 20
"""After decompression. A game of 2,048 plies with 593 policy moves at each fits."""
MAX_GAME_BATCH_BYTES = MAX_RAW_BYTES + (64 << 10)
"""As sent. Data that does not compress grows a little."""
TARGET_RAW_BYTES = 1 << 20

_MAGIC = b"KMB\x00"
_PREFIX = struct.Struct("<4sI")  # magic, CRC-32 of all that follows
_SIZES = struct.Struct("<6I")  # a GameBatchHeader
_HEADER_BYTES = _PREFIX.size + _SIZES.size

_PLY_COLUMNS: dict[str, np.dtype[Any]] = {
    "move_codes": np.dtype("<u2"),
    "search_values": np.dtype("<f4"),
    "full_search": np.dtype("u1"),
    "models": np.dtype("<i4"),
    "policy_lengths": np.dtype("<u2"),
}
_POLICY_COLUMNS = dict.fromkeys(("policy_codes", "policy_weights"), np.dtype("<u2"))
_PLY_BYTES = sum(dtype.itemsize for dtype in _PLY_COLUMNS.values())
_POLICY_BYTES = sum(dtype.itemsize for dtype in _POLICY_COLUMNS.values())

Columns = dict[str, NDArray[Any]]
_Texts = Annotated[list[str], msgspec.Meta(max_length=3 * MAX_GAMES)]


class _RareColumns(msgspec.Struct, omit_defaults=True):
    """The columns that most batches do without."""

    exact_scores: ExactColumn | None = None


_TAILS: dict[int, Any] = {1: _Texts, 2: tuple[_Texts, _RareColumns]}
"""By version: what follows the fixed columns, in MessagePack."""


class GameBatchError(KifumillError):
    """Bytes that are not a batch, or games that do not fit in one."""


class GameBatchHeader(NamedTuple):
    """A batch's version and sizes. `text_bytes` includes the exact scores."""

    format: int
    games: int
    positions: int
    policy_entries: int
    text_bytes: int
    compressed_bytes: int

    @property
    def raw_bytes(self) -> int:
        return _raw_bytes(self.games, self.positions, self.policy_entries, self.text_bytes)


def encode_game_batch(games: Sequence[Game]) -> bytes:
    """Raises `GameBatchError` if the games do not fit in one batch: `group_games` sees to that."""
    if not 0 < len(games) <= MAX_GAMES:
        raise GameBatchError(f"a batch holds 1 to {MAX_GAMES} games, not {len(games)}")
    texts: dict[str, int] = {}
    table = np.array([_game_row(game, texts) for game in games], GAME_ROW)
    columns = {
        name: np.concatenate([_column_of(game, name) for game in games])
        for name in _PLY_COLUMNS | _POLICY_COLUMNS
    }
    return _encode(table, columns, [_printable(each) for each in texts], _exact_scores(games))


def encode_single_positions(
    positions: SinglePositions, ids: NDArray[np.uint8], worker: str
) -> bytes:
    """The batch of up to `MAX_GAMES` games of one move, with no `Game` made. `ids` is (n, 16)."""
    count, moves = len(ids), positions.move_codes
    table = np.zeros(count, GAME_ROW)
    table["id"], table["start_sfen"] = ids.view("V16")[:, 0], np.arange(count)
    table["worker"], table["settings"] = count, count + 1
    table["ending"] = np.where(positions.mates, ENDINGS.index("mate"), ENDINGS.index("unknown"))
    table["plies"], table["winner"], table["has_result"] = 1, positions.winners, True
    columns = {
        "move_codes": moves,
        "search_values": positions.search_values,
        "full_search": np.ones(count, np.bool_),
        "models": np.full(count, NO_MODEL),
        "policy_lengths": moves != 0,
        "policy_codes": moves[moves != 0],
        "policy_weights": np.ones(np.count_nonzero(moves), np.uint16),
    }
    texts = [*positions.sfens, _printable(worker), "{}"]
    return _encode(table, columns, texts, positions.exact_scores)


def _encode(table: NDArray[Any], columns: Columns, texts: list[str], exact: Values | None) -> bytes:
    rare = _RareColumns()
    if exact is not None and not np.isnan(exact).all():
        rare.exact_scores = ExactColumn.pack(exact, table["plies"])
    text = msgspec.msgpack.encode((texts, rare))
    layout = _PLY_COLUMNS | _POLICY_COLUMNS
    planes = [_to_planes(columns[name].astype(dtype)) for name, dtype in layout.items()]
    raw = b"".join([_to_planes(table), *planes, text])
    _check_raw_size(len(raw))
    body = zstandard.ZstdCompressor(level=3).compress(raw)
    counts = len(table), len(columns["move_codes"]), len(columns["policy_codes"])
    checked = _SIZES.pack(GAME_BATCH_FORMAT, *counts, len(text), len(body)) + body
    return _PREFIX.pack(_MAGIC, zlib.crc32(checked)) + checked


def decode_game_batch(data: bytes, logit_factor: float = 1) -> list[Game]:
    """The games of a well-formed batch. Whether they are legal is for `check_game` to say.

    `logit_factor` mends the values of games that were imported at the wrong score scale.
    """
    return decode_game_columns(data, logit_factor).games()


def decode_game_columns(data: bytes, logit_factor: float = 1) -> GameColumns:
    """`decode_game_batch`, with no `Game` made."""
    header = read_header(data)
    raw = _decompress(data[_HEADER_BYTES:], header.raw_bytes)
    table = _from_planes(raw, 0, header.games, GAME_ROW)
    columns, offset = {}, table.nbytes
    for name, dtype in (_PLY_COLUMNS | _POLICY_COLUMNS).items():
        count = header.positions if name in _PLY_COLUMNS else header.policy_entries
        columns[name] = _from_planes(raw, offset, count, dtype)
        offset += columns[name].nbytes
    _check_columns(header, table, columns)
    try:
        tail = msgspec.msgpack.decode(raw[offset:], type=_TAILS[header.format])
        texts, rare = (tail, _RareColumns()) if header.format == 1 else tail
        exact = rare.exact_scores.unpack(table["plies"]) if rare.exact_scores else None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise GameBatchError(f"the batch's texts or exact scores are malformed ({error})") from None
    _check_table(table, texts)
    if logit_factor != 1:
        columns["search_values"], exact = rescale(columns["search_values"], exact, logit_factor)
    columns["full_search"] = columns["full_search"].view(np.bool_)
    return GameColumns(table, texts, exact_scores=exact, **columns)


def read_header(data: bytes) -> GameBatchHeader:
    """Check a batch's checksum, version and limits, without decompressing it."""
    if len(data) > MAX_GAME_BATCH_BYTES:
        raise GameBatchError(f"the batch is over the limit of {MAX_GAME_BATCH_BYTES:,} bytes")
    if len(data) < _HEADER_BYTES or not data.startswith(_MAGIC):
        raise GameBatchError("this is not a batch of games")
    if zlib.crc32(memoryview(data)[_PREFIX.size :]) != _PREFIX.unpack_from(data)[1]:
        raise GameBatchError("the batch's checksum does not match")
    header = GameBatchHeader(*_SIZES.unpack_from(data, _PREFIX.size))
    if header.format > GAME_BATCH_FORMAT:
        raise NewerFormatError(f"the batch has format {header.format}: upgrade kifumill")
    if header.format not in _TAILS or _HEADER_BYTES + header.compressed_bytes != len(data):
        raise GameBatchError("the batch's header does not describe it")
    if not 0 < header.games <= MAX_GAMES:
        raise GameBatchError(f"a batch holds 1 to {MAX_GAMES} games, not {header.games}")
    _check_raw_size(header.raw_bytes)
    return header


def group_games(games: Iterable[Game]) -> Iterator[list[Game]]:
    """Cut a stream of games into groups that each make a batch of a handy size."""
    group: list[Game] = []
    size = 0
    for game in games:
        text = len(game.start_sfen) + len(game.worker)
        text += 0 if game.exact_scores is None else game.exact_scores.nbytes
        game_size = _raw_bytes(1, len(game), len(game.policy_codes), text)
        if group and (size + game_size > TARGET_RAW_BYTES or len(group) == MAX_GAMES):
            yield group
            group, size = [], 0
        group.append(game)
        size += game_size
    if group:
        yield group


def split_game_batches(data: bytes) -> Iterator[bytes]:
    """Part batches that lie back to back. What is left over comes last, and fails to decode."""
    start = 0
    while start < len(data):
        end = start + _HEADER_BYTES
        if end <= len(data):
            end += GameBatchHeader(*_SIZES.unpack_from(data, start + _PREFIX.size)).compressed_bytes
        yield data[start:end]
        start = end


def _raw_bytes(games: int, positions: int, policy_entries: int, text_bytes: int) -> int:
    per_move = positions * _PLY_BYTES + policy_entries * _POLICY_BYTES
    return games * GAME_ROW.itemsize + per_move + text_bytes


def _check_raw_size(size: int) -> None:
    if size > MAX_RAW_BYTES:
        raise GameBatchError(f"the batch unpacks to {size:,} bytes; the limit is {MAX_RAW_BYTES:,}")


def _printable(text: str) -> str:
    """A file name that is not UTF-8 reaches us with lone surrogates, which cannot be encoded."""
    return text.encode(errors="backslashreplace").decode()


def _game_row(game: Game, texts: dict[str, int]) -> tuple[bytes | int, ...]:
    if len(game.id) != 32 or game.id.strip("0123456789abcdef"):
        raise GameBatchError(f"a game's id is 32 lower-case hex digits, not {game.id!r}")
    if not 0 <= game.seed < 1 << 64:
        raise GameBatchError(f"game {game.id}: seed {game.seed} is not an unsigned 64-bit number")
    exact = game.search_values if game.exact_scores is None else game.exact_scores
    per_ply = len(game.search_values), len(game.full_search), len(game.models), len(exact)
    if {*per_ply, len(game.policy_offsets) - 1} != {len(game)} or not (
        game.policy_offsets[-1] == len(game.policy_codes) == len(game.policy_weights)
    ):
        raise GameBatchError(f"game {game.id}: its arrays do not agree in length")
    own_texts = game.start_sfen, game.worker, game.settings
    return (
        bytes.fromhex(game.id),
        game.seed,
        len(game),
        *(texts.setdefault(text, len(texts)) for text in own_texts),
        ENDINGS.index(game.ending),
        WINNERS.index(game.winner),
        game.has_result,
        game.played_out,
    )


def _column_of(game: Game, name: str) -> NDArray[Any]:
    if name == "policy_lengths":
        return game.policy_offsets[1:] - game.policy_offsets[:-1]
    return getattr(game, name)


def _exact_scores(games: Sequence[Game]) -> Values | None:
    """(positions,), with NaN for the games that have none. None if no game has any."""
    own = [game.exact_scores for game in games]
    if all(each is None for each in own):
        return None
    pairs = zip(games, own, strict=True)
    return np.concatenate([np.full(len(game), np.nan) if it is None else it for game, it in pairs])


def _to_planes(column: NDArray[Any]) -> bytes:
    """All first bytes, then all second bytes and so on: alike bytes together compress better."""
    return column.view(np.uint8).reshape(len(column), column.itemsize).T.tobytes()


def _from_planes(raw: bytes, offset: int, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
    width = dtype.itemsize
    planes = np.frombuffer(raw, np.uint8, count * width, offset).reshape(width, count)
    if width == 2:  # the policy columns: far quicker than NumPy's strided copy
        return (planes[1].astype(dtype) << 8) | planes[0]
    return planes.T.copy().view(dtype).reshape(count)


def _decompress(body: bytes, size: int) -> bytes:
    try:
        # zstandard allocates whatever the frame claims, even past `max_output_size`.
        if zstandard.frame_content_size(body) != size:
            raise GameBatchError("the batch does not unpack to the size that it states")
        return zstandard.ZstdDecompressor().decompress(body, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise GameBatchError(f"the batch does not unpack ({error})") from None


def _check_columns(header: GameBatchHeader, table: NDArray[Any], columns: Columns) -> None:
    if table["plies"].sum(dtype=np.int64) != header.positions:
        raise GameBatchError("the batch's games do not add up to its positions")
    if columns["policy_lengths"].sum(dtype=np.int64) != header.policy_entries:
        raise GameBatchError("the batch's policy targets do not add up to its entries")
    if (columns["full_search"] > 1).any() or not columns["policy_weights"].all():
        raise GameBatchError("the batch has a search flag or a policy weight out of range")
    values = columns["search_values"]
    if (values < 0).any() or (values > 1).any():
        raise GameBatchError("the batch has a search value outside 0 to 1")


def _check_table(table: NDArray[Any], texts: list[str]) -> None:
    last_text = np.maximum(np.maximum(table["start_sfen"], table["worker"]), table["settings"])
    wrong = (last_text >= len(texts)) | ((table["has_result"] | table["played_out"]) > 1)
    wrong |= (table["ending"] >= len(ENDINGS)) | (table["winner"] >= len(WINNERS))
    if wrong.any():
        game_id = table["id"][wrong.argmax()].tobytes().hex()
        raise GameBatchError(f"game {game_id} has a field out of range")
