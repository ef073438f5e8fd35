"""Find the columns that hold the quality of another column's readings, and interpret their codes."""

import re
from collections.abc import Mapping, Sequence
from enum import Enum

import numpy as np

from itnet.io.cells import CellKind, classify_cell, is_gap_word, make_name_key, parse_number
from itnet.io.time_fields import ColumnSample, Samples

# A column with more distinct numbers than this holds measurements.
MAX_CODE_COUNT = 12
_WORD = "quality(?:[ _]?(?:code|flag))?|qual|q|qc|qf|flags?|status|validity"
_SUFFIXED_NAME = re.compile(rf"(?P<stem>.+?)[\W_]*(?:{_WORD})\W*", re.IGNORECASE)
_PREFIXED_NAME = re.compile(rf"(?:{_WORD})[\W_]+(?P<stem>.+)", re.IGNORECASE)
_BARE_NAME = re.compile(
    rf"(?:(?:data|opc|tag)[ _]?)?(?:{_WORD}|integrity|(?:is ?)?(?:good|valid)|qn)[\W_0-9]*", re.IGNORECASE
)
_VALUE_SUFFIX = re.compile(r"[\W_]+(?:value|val|pv)\W*$|\s*[(\[].*", re.IGNORECASE)
_GOOD_TEXT = re.compile(r"good.*|ok|valid", re.IGNORECASE)
_BAD_TEXT = re.compile(r"(?:bad|err|fail|invalid|fault).*|.*\b(?:bad|fail(?:ed|ure)?|time ?out|not connected)\b.*")
_OPC_GOOD, _OPC_UNCERTAIN = 192, 64
_OPC_UA_BAD = 0x8000_0000
_BOOLEANS = {"true": 1.0, "false": 0.0}


class Quality(Enum):
    # The reading is missing, and an estimate may replace it.
    BAD = "bad"
    # The reading is missing, but its cell says something, such as "over range", and is kept.
    STATE = "state"
    # The equipment is off. A reading is valid, but an empty cell is not to be filled.
    IDLE = "idle"


def find_quality_columns(samples: Samples, names: Sequence[str]) -> dict[int, int | None]:
    """Return the index of each quality column among `samples`, with that of the column it describes, if known."""
    stems = {_make_stem_key(_VALUE_SUFFIX.sub("", name)): index for index, name in enumerate(names)}
    stems |= {_make_stem_key(name): index for index, name in enumerate(names)}
    targets: dict[int, int | None] = {}
    unnamed = []
    for index, sample in samples.items():
        match = _SUFFIXED_NAME.fullmatch(sample.name) or _PREFIXED_NAME.fullmatch(sample.name)
        target = stems.get(_make_stem_key(match["stem"])) if match else None
        is_bare = bool(_BARE_NAME.fullmatch(sample.name)) and sample.name.lower() != "q"
        if (target not in (None, index) or is_bare) and _has_codes(sample):
            targets[index] = None if target == index else target
        elif _has_standard_codes(sample):
            unnamed.append(index)
            targets[index] = None
    # A lone column that rests at 192 is a sensor, unless its name says otherwise.
    if len(targets) == len(unnamed) == 1 and samples[unnamed[0]].kind is CellKind.NUMBER:
        return targets if re.search(rf"(?i)(?:\b|_)(?:{_WORD})\b", samples[unnamed[0]].name) else {}
    # Columns that alternate with the readings each describe the preceding one.
    unattached = [index for index, target in targets.items() if target is None]
    if len(unattached) > 1 and all(index - 1 in samples and index - 1 not in targets for index in unattached):
        return targets | {index: index - 1 for index in unattached}
    return {
        index: target for index, target in targets.items() if index not in unnamed or not samples[index].numbers.size
    }


def _make_stem_key(name: str) -> str:
    # The separator before a suffix absorbs the closing bracket of "P [bar]_status".
    return make_name_key(name).rstrip(")]}.%°")


def _has_codes(sample: ColumnSample) -> bool:
    return not np.any(sample.numbers % 1) and len(set(sample.numbers)) <= MAX_CODE_COUNT


def _has_standard_codes(sample: ColumnSample) -> bool:
    """Return whether most cells say "Good" or 192."""
    cells = sample.nonempty_cells
    good_count = sum(cell in ("192", "192.0") or bool(_GOOD_TEXT.fullmatch(cell)) for cell in cells)
    return 2 * good_count > len(cells) and _has_codes(sample)


def interpret_codes(counts: Mapping[str, int], name: str, good_codes: Sequence[str]) -> dict[str, Quality] | None:
    """Return the codes in `counts` that do not mark a usable reading, or None if their convention is unknown."""
    numbers = {code: _parse_code(code) for code in counts if code}
    states = {code: state for code in numbers if (state := _classify_state(code))}
    if good_codes:
        good = {code.lower() for code in good_codes} | {*filter(np.isfinite, map(_parse_code, good_codes))}
        bad_codes = [code for code, number in numbers.items() if good.isdisjoint((code.lower(), number))]
        return {code: Quality.STATE if code in states else Quality.BAD for code in bad_codes}
    words = {code: Quality.BAD for code in numbers if _BAD_TEXT.fullmatch(code.lower())} | states
    numbers = {code: number for code, number in numbers.items() if not np.isnan(number)}
    values, total = set(numbers.values()), sum(counts[code] for code in numbers)
    usual = numbers[max(numbers, key=counts.__getitem__)] if numbers else None
    usual_count = sum(counts[code] for code, number in numbers.items() if number == usual)
    if _OPC_GOOD in values:
        # Ignition extends OPC's codes: from 256 they are bad as well. An uncertain reading is left to the monitor.
        bad_values = {value for value in values if not _OPC_UNCERTAIN <= value < 256}
    elif len(values) < 2 or max(values) >= _OPC_UA_BAD:
        bad_values = {value for value in values if value >= _OPC_UA_BAD}
    elif usual == 1 and values <= {1, 2, 3, 4, 9} and re.search("(?i)qc|flag", name) and values & {4, 9}:
        bad_values = {4, 9}  # the ocean observing convention (QARTOD): 4 failed, 9 missing
    # A status may be that of a pump, and a flux tower's "QC" of 1 marks a good estimate.
    elif values == {0, 1} and usual_count >= 0.8 * total and not re.search(r"(?i)status|qc\W*$", name):
        bad_values = values - {usual}
    else:
        return words or None
    return words | {code: Quality.BAD for code, number in numbers.items() if number in bad_values}


def _parse_code(code: str) -> float:
    if re.fullmatch("0x[0-9a-f]{1,8}", text := code.lower()):
        return float(int(text, 16))
    return _BOOLEANS.get(text, parse_number(text, "."))


def _classify_state(code: str) -> Quality | None:
    if classify_cell(code) is not CellKind.STATUS or is_gap_word(code):
        return None
    return Quality.STATE if re.search("(?i)bad|range|flow|serv|calib|offline", code) else Quality.IDLE
