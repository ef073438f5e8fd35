"""Match column names from options or models to the columns of a table."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from itnet.io.cells import make_name_key
from itnet.io.messages import format_list


def match_names(requested: Sequence[str], names: Sequence[str]) -> list[int | None]:
    """Return the index in `names` of each requested name: an exact match, a unique normalized match, or None."""
    exact_indices = {name: index for index, name in enumerate(names)}
    normalized_indices: dict[str, int | None] = {}
    requested_names = set(requested)
    for index, name in enumerate(names):
        if name not in requested_names:
            key = make_name_key(name)
            normalized_indices[key] = None if key in normalized_indices else index
    return [exact_indices.get(name, normalized_indices.get(make_name_key(name))) for name in requested]


def select_columns(patterns: Sequence[str], names: Sequence[str], option: str) -> list[int]:
    """Return the indices that match `patterns`, in pattern order. `option` is the flag to name in errors."""
    selected: list[int] = []
    for pattern in patterns:
        indices = _match_pattern(pattern, names)
        if not indices:
            parts = [_match_pattern(part.strip(), names) for part in pattern.split(",")]
            if not all(parts):
                missing = pattern.split(",")[parts.index([])].strip()
                raise ValueError(f"{option}: no column is named {missing!r}; the columns are {format_list(names, 12)}")
            indices = [index for part in parts for index in part]
        selected += indices
    return list(dict.fromkeys(selected))


def _match_pattern(pattern: str, names: Sequence[str]) -> list[int]:
    (index,) = match_names([pattern], names)
    if index is not None:
        return [index]
    # Brackets are common in names, as in "Flow [t/h]", so only * and ? are wildcards.
    wildcard = pattern.replace("[", "[[]")
    return [index for index, name in enumerate(names) if fnmatchcase(name, wildcard)]
