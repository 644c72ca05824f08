"""How games travel and are kept."""

from typing import Annotated

from kifumill_core.config.section import Section, doc


class DeliverySettings(Section, frozen=True, kw_only=True):
    """`[delivery]`: how games get from a worker to the trainer."""

    keys: Annotated[
        str, doc("A folder made by `kifumill keys`. Empty: only the same user, on loopback.")
    ] = ""
    insecure: Annotated[
        bool, doc("Without keys, allow any address, and any user at the other end.")
    ] = False
    spool_mb: Annotated[
        float, doc("A worker pauses when its undelivered games take this much.", gt=0, le=1e7)
    ] = 1024.0
    keep_delivered: Annotated[
        bool, doc("Keep acknowledged batches in the spool's `delivered` folder, without limit.")
    ] = False
    resend_seconds: Annotated[
        float, doc("Wait for an ack before the first resend.", ge=0.01, le=3600)
    ] = 3.0
    silence_seconds: Annotated[
        float, doc("Silence from the trainer after which a worker connects anew.", ge=0.1, le=3600)
    ] = 20.0
    model_cache: Annotated[
        str, doc("Where a node's workers share downloaded models. Empty: a folder under TMPDIR.")
    ] = ""


class StorageSettings(Section, frozen=True, kw_only=True):
    """`[storage]`: how much room a run's shards and logs may take."""

    shard_mb: Annotated[float, doc("A shard is closed at this size.", gt=0, le=4096)] = 64.0
    keep_gb: Annotated[
        float, doc("Delete the oldest shards beyond this size. 0: delete nothing.", ge=0, le=1e9)
    ] = 0.0
    rejected_mb: Annotated[
        float, doc("Room for the trainer's copies of rejected batches.", ge=0, le=1e7)
    ] = 256.0
    log_mb: Annotated[float, doc("Most that each log may hold.", gt=0, le=1e6)] = 16.0
