"""The error that a user can put right."""

import errno


class KifumillError(ValueError):
    """Bad input or an unusable environment.

    The message is one line that names the cause and the fix. The command line prints it with no
    traceback and exits with status 2.
    """


def is_disk_full(error: BaseException) -> bool:
    """Whether the error says that a disk or a quota has no room."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def brief(text: str, most: int = 80) -> str:
    """A user's input, cut to fit in a message."""
    return text if len(text) <= most else f"{text[: most - 3]}..."
