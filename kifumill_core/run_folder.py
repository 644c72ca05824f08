"""`RunFolder` under the name that the manual gives it."""

from kifumill_core.run.folder import RunFolder

__all__ = ["RunFolder"]
