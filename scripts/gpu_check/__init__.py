"""`scripts/gpu-check`. Only `jobs/` imports more than the standard library, in other processes."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
PACK = ROOT / ".gpu-check"
PYTHON = "3.12"


class CheckError(Exception):
    """Its message is all that the user needs."""
