"""Compiled kernels: arrays in, arrays out.

Each kernel module is built once per instruction set. Each package appends the directory of the widest build that the
processor supports to its `__path__`, so `itcore.layers` is that build, for Python and for `cimport` alike. The
environment variable ITCORE_ISA selects another build.
"""

import os

from itcore import cpu

_ROOT = os.path.dirname(cpu.__file__)
INSTRUCTION_SETS = tuple(name for name in cpu.get_instruction_sets() if os.path.isdir(os.path.join(_ROOT, f"_{name}")))
INSTRUCTION_SET = os.environ.get("ITCORE_ISA") or INSTRUCTION_SETS[-1]
if INSTRUCTION_SET not in INSTRUCTION_SETS:
    raise ImportError(f"ITCORE_ISA is {INSTRUCTION_SET!r}, but this build and processor offer {INSTRUCTION_SETS}")


def get_build_directory(package: str) -> str:
    """Return the directory that holds the extension modules of `package` for the selected instruction set."""
    return os.path.join(_ROOT, f"_{INSTRUCTION_SET}", *package.split(".")[1:])


__path__.append(get_build_directory(__name__))
