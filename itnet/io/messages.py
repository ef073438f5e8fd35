"""Format counts and lists for messages."""

from collections.abc import Iterable, Mapping


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(names: Iterable[str], limit: int = 6) -> str:
    """Join the first `limit` names, and count the remainder."""
    names = list(names)
    suffix = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix


def format_largest_counts(counts: Mapping[str, int]) -> str:
    """List the names with a non-zero count, by decreasing count."""
    names = sorted(filter(counts.get, counts), key=lambda name: -counts[name])
    return format_list((f"{name} ({counts[name]:,})" for name in names), 8)
