"""How many cores this process has been granted."""

import psutil


def usable_cores() -> int:
    """Those that this process may use, which under Slurm is not all."""
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()
