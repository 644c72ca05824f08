"""`python -m kifumill`."""

import sys
from pathlib import Path

from kifumill.cli import main

if __name__ == "__main__":
    # A user's own trainer.py or generator.py in the current folder must not shadow ours.
    if Path(__file__).resolve().parent.parent != Path.cwd():
        sys.path[:] = [entry for entry in sys.path if entry not in ("", str(Path.cwd()))]
    main()
