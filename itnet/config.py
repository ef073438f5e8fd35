"""The build and library versions, for bug reports and benchmark records."""

import platform
from importlib import metadata

import itcore
import itnet
from itcore import parallel, tiles


def get_config() -> dict[str, str]:
    return {
        "itnet": itnet.__version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        "instruction set": f"{itcore.INSTRUCTION_SET}, {tiles.VECTOR_LANES} lanes",
        "usable instruction sets": ", ".join(itcore.INSTRUCTION_SETS),
        "threads": f"{parallel.default_threads()} (OpenMP)" if parallel.OPENMP else "1 (built without OpenMP)",
        "bounds checks": "on" if parallel.CHECKED else "off",
        **{name: metadata.version(name) for name in ("numpy", "scipy", "scikit-learn")},
    }


def show_config() -> None:
    """Print the versions, the instruction set and the threads in use."""
    for name, value in get_config().items():
        print(f"{name + ':':25}{value}")
