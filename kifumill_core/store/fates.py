"""Whether a game batch was stored or rejected. The ledger only counts a stream's rejections."""

from kifumill_core.run.folder import RunFolder
from kifumill_core.store import shards
from kifumill_core.store.frames import FrameHeader, Kind


class Fates:
    """What last became of each batch of one stream, read from the newest shard back as needed."""

    def __init__(self, run: RunFolder, stream: bytes, newest: int) -> None:
        self._run, self._stream = run, stream
        self._unread = [number for number in shards.list_shards(run) if number <= newest]
        self._kinds: dict[int, Kind] = {}

    def note(self, header: FrameHeader) -> None:
        """Take in a frame that has just been read or written."""
        if header.source == self._stream and header.kind != Kind.MISSING:
            self._kinds[header.sequence] = header.kind

    def of(self, sequence: int) -> Kind | None:
        """None if no shard that is kept has the game batch."""
        while sequence not in self._kinds and self._unread:
            later, self._kinds = self._kinds, {}
            for frame in shards.list_frames(self._run, self._unread.pop()):
                self.note(frame.header)
            self._kinds |= later
        return self._kinds.get(sequence)
