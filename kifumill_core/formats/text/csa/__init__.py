"""CSA game records."""
