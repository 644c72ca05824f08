"""`bench check`: proves a device within a time limit, at the config's own sizes."""
