"""Small inputs, each written after a fault in a real file. Their results are model-labelled."""

from pathlib import Path

CASES = Path(__file__).parent / "data" / "cases"
