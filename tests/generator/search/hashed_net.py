"""A network that hashes the path from the root. `mctx_fixtures.py` gives mctx the same."""

import hashlib


def _fraction(*words):
    return int.from_bytes(hashlib.sha256(repr(words).encode()).digest()[:2], "little") / 65536


def logit(salt, path, label):
    """`path` holds the policy labels of the moves from the root."""
    return 6 * _fraction(salt, tuple(path), label) - 3


def value(salt, path):
    return 0.1 + 0.8 * _fraction(salt, tuple(path))
