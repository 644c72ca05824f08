"""The error that a user can put right."""


class KifumillError(ValueError):
    """Bad input or an unusable environment.

    The message is one line that names the cause and the fix. The command line prints it with no
    traceback and exits with status 2.
    """
