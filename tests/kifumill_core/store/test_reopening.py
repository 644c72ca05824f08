from kifumill_core.config.delivery import StorageSettings
from kifumill_core.records.game_batch import encode_game_batch
from kifumill_core.run.folder import RunFolder
from kifumill_core.store.frames import Kind
from kifumill_core.store.log import ShardLog, read_ledger
from kifumill_core.store.shards import list_shards, shard_path
from kifumill_core.store.verify import Verifier
from tests.games import random_game


def test_a_repair_takes_no_imports_size_for_a_count_of_lost_batches(tmp_path):
    run, size, stream, later = RunFolder.create(tmp_path), b"s" * 16, b"w" * 16, b"l" * 16
    log = ShardLog(run, StorageSettings(shard_mb=0.001))
    with log.transaction():
        log.add(Kind.IMPORTED, source=size, sequence=50_000)
        log.add(Kind.DELIVERED, encode_game_batch([random_game(0, 60)]), stream, 1)
    for sequence in range(1, 9):
        with log.transaction():
            log.add(Kind.DELIVERED, encode_game_batch([random_game(sequence, 60)]), later, sequence)
    assert len(list_shards(run)) > 1
    first = shard_path(run, 0)
    first.write_bytes(first.read_bytes().replace(size, b"x" * 16).replace(stream, b"y" * 16))
    assert list(Verifier(run, repair=True, write_off=True).problems())
    assert read_ledger(run).gaps == {stream: [(1, 1)]}
