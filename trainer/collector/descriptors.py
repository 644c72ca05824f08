"""Keeping descriptors for the collector's own files, however many workers connect.

ZeroMQ accepts connections until none is left, and then nothing can be stored for anyone. So the
gate hangs up on those that come too near the limit. Their workers try again.
"""

import resource

AMPLE_DESCRIPTORS = 8192
_MOST_DESCRIPTORS = 1 << 16
_RESERVE = 128


def raise_descriptor_limit() -> int:
    """Returns the limit that is now in force."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    most = _MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MOST_DESCRIPTORS)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
    return max(soft, most)


def is_surplus(descriptor: int, limit: int) -> bool:
    """Whether a new connection leaves too few. A new descriptor is the lowest that is free."""
    return descriptor >= limit - min(_RESERVE, limit // 2)
