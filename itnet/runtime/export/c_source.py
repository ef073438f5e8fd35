"""Render a model as one C99 source file and its header, from the templates in this package."""

import functools
import itertools
import re
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from itcore.network.projection import MAX_EVALUATIONS, MAX_SCALED_VALUE, compute_pseudo_inverse
from itnet.runtime.atomic import replace_atomically
from itnet.runtime.export import description as constants
from itnet.runtime.export.description import Description, EmulatorDescription, ReducerDescription, check_size

MAX_VALUES = 20_000_000  # about 450 MB of source
# Tables are padded to whole blocks, because compilers vectorize loops of a fixed length.
BLOCK_SIZE, POINT_BLOCK_SIZE = 8, 32
MAX_STRING_BYTES = 4095  # the longest literal that C99 guarantees
_NON_FINITE_LITERALS = {"nan": "NAN", "inf": "HUGE_VAL", "-inf": "-HUGE_VAL"}


def write_files(model: Description, source_path: Path, header_path: Path, prefix: str) -> None:
    if not (isinstance(prefix, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", prefix)):
        raise ValueError(f"prefix={prefix!r} must be an ASCII letter, followed by letters, digits and underscores")
    if re.search(r"""["'\\?]""", header_path.name) or not header_path.name.isprintable():
        raise ValueError(f"the file name {source_path.name!r} has a character that is not portable in an #include")
    check_size(model, MAX_VALUES, "C")
    context = {"model": model, "prefix": prefix, "PREFIX": prefix.upper(), "header_name": header_path.name}
    if isinstance(model, EmulatorDescription):
        kind, context = "emulator", context | _build_emulator_tables(model)
    else:
        kind, context = "reducer", context | _build_reducer_tables(model)
    # Both files are complete before either replaces its target.
    with replace_atomically(source_path) as source, replace_atomically(header_path) as header:
        for template, path in ((f"{kind}.c.jinja", source), (f"{kind}.h.jinja", header)):
            _create_environment().get_template(template).stream(context).dump(str(path), "utf-8")


@functools.cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"initializer": format_initializer, "string_literal": format_string_literal}
    environment.globals |= {
        "constants": constants,
        "MAX_EVALUATIONS": MAX_EVALUATIONS,
        "MAX_SCALED_VALUE": MAX_SCALED_VALUE,
    }
    environment.globals |= {"BLOCK_SIZE": BLOCK_SIZE, "POINT_BLOCK_SIZE": POINT_BLOCK_SIZE}
    return environment


def _build_emulator_tables(model: EmulatorDescription) -> dict[str, Any]:
    # Expansions usually differ only in their length scales and coefficients, so equal points are written once.
    point_sets = {expansion.points.tobytes(): expansion.points for expansion in model.expansions}
    transforms = np.select(
        [model.exponents == 0, model.exponents == 0.5, model.floor == 0], ["EXPONENTIAL", "SQUARE", "CLIP"], "IDENTITY"
    )
    return {
        "layers": [np.array([_split_blocks(weights) for weights in layer]) for layer in model.layers],
        "point_sets": [_split_blocks(points, POINT_BLOCK_SIZE) for points in point_sets.values()],
        "point_set_indices": [list(point_sets).index(expansion.points.tobytes()) for expansion in model.expansions],
        "coefficients": [_split_blocks(expansion.coefficients, POINT_BLOCK_SIZE) for expansion in model.expansions],
        "decoder": _split_blocks(model.decoder),
        "transforms": None if (transforms == "IDENTITY").all() else transforms,
    }


def _build_reducer_tables(model: ReducerDescription) -> dict[str, Any]:
    """As in itcore, a complete row is searched in an orthonormal basis of the output layer, if that is smaller."""
    n_padding = -len(model.codebook) % BLOCK_SIZE
    codebook, outputs = (np.pad(a, [(0, n_padding), (0, 0)], "edge") for a in (model.codebook, model.codebook_outputs))
    tables = {"codebook": codebook, "codebook_outputs": outputs.T.astype(np.float32), "basis": None}
    matrix = model.output_layer[:, :-1]
    if model.is_linear:
        basis = compute_pseudo_inverse(matrix)
    elif model.output_range is None and len(matrix) > 2 * matrix.shape[1]:
        basis = np.linalg.qr(matrix)[0].T
    else:
        return tables
    return tables | {
        "basis": basis.T,
        "compact_layer": basis @ model.output_layer,
        "compact_codebook_outputs": (basis @ outputs.T).astype(np.float32),
    }


def _split_blocks(matrix: np.ndarray, block_size: int = BLOCK_SIZE) -> np.ndarray:
    """Return (n_blocks * n_columns, block_size): each block of rows transposed, and the last padded with zeros."""
    padded = np.pad(matrix.astype(float), [(0, -len(matrix) % block_size), (0, 0)])
    return padded.reshape(-1, block_size, matrix.shape[1]).transpose(0, 2, 1).reshape(-1, block_size)


def format_initializer(array: np.ndarray, indent: str = "") -> str:
    """Return nested braces of literals that round-trip. The elements of a string array are identifiers."""
    inner = indent + "    "
    if array.ndim > 1:
        lines = [format_initializer(item, inner) for item in array]
    else:
        literals, per_line = _format_literals(array), {"d": 4, "f": 6}.get(array.dtype.char, 8)
        lines = [", ".join(batch) for batch in itertools.batched(literals, per_line, strict=False)]
        if indent or len(lines) == 1:
            return "{" + f",\n{indent} ".join(lines) + "}"
    return f"{{\n{inner}" + f",\n{inner}".join(lines) + f"\n{indent}}}"


def _format_literals(array: np.ndarray) -> list[str]:
    if array.dtype == np.float32:
        return [f"{value:.8e}f" for value in np.where(np.abs(array) < 1e-37, 0, array).tolist()]
    literals = list(map(str, (array.astype(int) if array.dtype == bool else array).tolist()))
    return list(map(_NON_FINITE_LITERALS.get, literals, literals))


def format_string_literal(text: str) -> str:
    """Return the UTF-8 bytes of `text` in ASCII. Escaping "?" prevents trigraphs, and "*" comment delimiters."""
    data = text.encode("utf-8", "backslashreplace")
    if len(data) > MAX_STRING_BYTES:
        characters = np.array([f"'\\{byte:03o}'" for byte in data + b"\0"])
        return f"(const char[]){format_initializer(characters, '    ')}"
    escaped = re.sub(rb'[^ -~]|["\\?*]', lambda match: b"\\%03o" % match[0][0], data)
    return f'"{escaped.decode("ascii")}"'
