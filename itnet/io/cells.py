"""The syntax of one cell. The patterns are valid in both Python's and Arrow's regex engines."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from enum import Enum
from functools import lru_cache

_EXPONENT = r"(?:[eE][-+]?[0-9]+)?"
PLAIN_NUMBER = {mark: rf"[-+]?(?:[0-9]+(?:[{mark}][0-9]*)?|[{mark}][0-9]+){_EXPONENT}" for mark in ".,"}
# Keyed by decimal mark.
THOUSANDS_SEPARATORS = {".": "[, '\u2019]", ",": "[. '\u2019]"}
GROUPED_NUMBER = {
    mark: rf"[-+]?[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+(?:[{mark}][0-9]*)?"
    for mark, group in THOUSANDS_SEPARATORS.items()
}
NUMBER = {mark: f"(?:{PLAIN_NUMBER[mark]}|{GROUPED_NUMBER[mark]})" for mark in ".,"}
# (pattern, replacement) pairs that normalize minus signs and Fortran's exponents (1.5D+02, 1.5-102), applied in order.
NUMBER_REWRITES = (
    ("^[\u2212\u2013]", "-"),
    (r"^\(([0-9., ]+)\)$", r"-\1"),
    (r"^([0-9., ]+)-$", r"-\1"),
    (r"^([-+]?[0-9]*[.,][0-9]*)[dD]([-+]?[0-9]+)$", r"\1e\2"),
    (r"^([-+]?[0-9]+)[dD]([-+][0-9]+)$", r"\1e\2"),
    (r"^([-+]?[0-9]?\.[0-9]+)([-+][0-9]{3})$", r"\1e\2"),
)

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = f"(?:{'|'.join(MONTHS)})[a-z]*"
_YEAR = "(?:[0-9]{4}|[0-9]{2})"
_DATE = (
    r"[0-9]{1,4}[-/.] ?[0-9]{1,2}[-/.] ?(?:[0-9]{4}|[0-9]{1,2})"
    rf"|[0-9]{{1,4}}[-/. ]*{_MONTH}[-/., ]*{_YEAR}|{_MONTH}[-/. ]+[0-9]{{1,2}}[-/, ]+{_YEAR}"
    r"|[0-9]{4}年[0-9]{1,2}月[0-9]{1,2}日|(?:19|20)[0-9]{2}[01][0-9][0-3][0-9]"
)
# These patterns match lower-case text.
CLOCK = (
    r"([0-9]{1,2})[:.h]?([0-9]{2})(?:[:.]?([0-9]{2})(?:[.,:]([0-9]+))?)? ?([ap]m)?"
    r" ?(?:z|utc|[a-z]{1,3}t)?(?:([-+])([0-9]{2}):?([0-9]{2})?)?"
)
_UNGROUPED_CLOCK = re.sub(r"\((?!\?)", "(?:", CLOCK)
TIMESTAMP = rf"(?:[a-z]{{3,9}},? )??(?P<date>{_DATE})(?:[t _,:-]+(?P<clock>{_UNGROUPED_CLOCK}))?"
YEARLESS_DATE = rf"{_MONTH}[-. ]+[0-9]{{1,2}}|[0-9]{{1,2}}[-. ]*{_MONTH}|[0-9]{{1,2}}[-/.][0-9]{{1,2}}"
# The groups are the date and the time of day.
YEARLESS_TIMESTAMP = rf"({YEARLESS_DATE})\.?,?( +[0-9]{{1,2}}:[0-9]{{2}}.*)"

# Words that say what the process or the instrument was doing: the value is not an ordinary, unrecorded one.
_STATE = re.compile(
    r".*\b(?:shut ?down|off|offline|down|stop(?:ped)?|standby|idle|trip(?:ped)?|closed|maintenance|calib[a-z]*"
    r"|(?:over|under) ?(?:range|flow|load)|(?:inp ?)?out ?(?:of ?)?(?:range|serv(?:ice)?))\b.*"
)
# Words that historians, loggers and spreadsheets write when a value was not recorded.
_GAP = re.compile(
    r"[-+]?(?:nan|inf|infinity|∞|1\.#[a-z]+0*)|n[./]?a\.?|<na>|nat|null|none|nil|\\n|[-\u2013—?*._/]+|m{1,2}|n[./]?d\.?"
    r"|#.*|\[-?[0-9]+\].*|err(?:or)?\b.*|bad.*|.*\b(?:bad|error|fail(?:ed|ure)?|fault|time ?out)\b.*"
    r"|no ?(?:good )?(?:data|result|sample|value|signal|reading|comm).*|missing|invalid|unavailable|unknown|undefined"
    r"|not (?:connect(?:ed)?|available)|configure|pt created|intf shut|scan off|arc off-line|[<(](?:null|missing)[>)]"
)
# The archive or the interface was off, not the process.
_COLLECTION_STATES = ("scan off", "arc off-line")
_MAX_VALUE_LENGTH = 200
_ANY_NUMBER = re.compile(f"{NUMBER['.']}|{NUMBER[',']}")
UNIT = r"(?: ?[%°][a-zA-Z]?| [a-zA-Zµμ][^ 0-9]{0,5}[23]?)"
_NUMBER_WITH_UNIT = re.compile(f"(?:{_ANY_NUMBER.pattern}){UNIT}")
# Merges the digits that the patterns treat alike, so that a column has few distinct texts to match.
_DIGIT_CLASSES = str.maketrans("3456789", "2111111")
_UNIT_SUFFIX = re.compile(f"{UNIT}$")
_NUMBER_REGEX = {mark: re.compile(pattern) for mark, pattern in NUMBER.items()}
TIMESTAMP_REGEX = re.compile(TIMESTAMP)
YEARLESS_REGEX = re.compile(YEARLESS_TIMESTAMP)
CLOCK_REGEX = re.compile(CLOCK)

# A spreadsheet evaluates such text as a formula unless it is prefixed with an apostrophe.
FORMULA = r"\s*(?:=.|[+@].*[0-9A-Za-z(]|-.*[A-Za-z(+*/])"
_FORMULA_ESCAPE = re.compile(f"'(?={FORMULA})")
_TIME_NAME = re.compile(
    r"(?:date|time|datetime|date[-/]time|timestamp(?:start|end)?|datum|zeit|zeitstempel|fecha|hora|epoch"
    r"|unixtime|elapsed(?:time)?|ts|tstamp|time(?:ms|us|ns|s|sec))(?:utc|local|[(\[].*)?"
)


class CellKind(Enum):
    EMPTY = "empty"
    NUMBER = "number"
    DATE = "date"
    CLOCK = "clock"
    STATUS = "status"
    WORD = "word"


def normalize_text(text: str) -> str:
    """Strip padding, and normalize digits, spaces, minus signs and exponents."""
    text = unicodedata.normalize("NFKC", text).strip().strip("\0")
    for pattern, replacement in NUMBER_REWRITES:
        text = re.sub(pattern, replacement, text)
    return text


@lru_cache(maxsize=1 << 16)
def classify_cell(text: str) -> CellKind:
    if len(text) > _MAX_VALUE_LENGTH:
        return CellKind.WORD
    if _ANY_NUMBER.fullmatch(text):
        return CellKind.NUMBER
    text = normalize_text(text)
    if not text:
        return CellKind.EMPTY
    if _ANY_NUMBER.fullmatch(text) or _NUMBER_WITH_UNIT.fullmatch(text):
        return CellKind.NUMBER
    text = text.lower()
    if TIMESTAMP_REGEX.fullmatch(text) or YEARLESS_REGEX.fullmatch(text):
        return CellKind.DATE
    if CLOCK_REGEX.fullmatch(text):
        return CellKind.CLOCK
    return CellKind.STATUS if _GAP.fullmatch(text) or _is_state(text) else CellKind.WORD


def parse_number(text: str, decimal: str) -> float:
    """Parse `text` with the decimal mark `decimal`; return NaN if it is not a number."""
    text = normalize_text(text)
    if not _NUMBER_REGEX[decimal].fullmatch(text):
        return math.nan
    return float(re.sub(THOUSANDS_SEPARATORS[decimal], "", text).replace(",", "."))


def strip_unit(text: str) -> str:
    return _UNIT_SUFFIX.sub("", text)


def infer_decimal_mark(texts: Iterable[str]) -> str | None:
    """Return the mark that most unambiguous numbers use (1,5 counts, 1,500 does not), or None."""
    votes = {".": 0, ",": 0}
    for text, count in Counter(text.translate(_DIGIT_CLASSES) for text in texts).items():
        number = text if _ANY_NUMBER.fullmatch(text) else strip_unit(normalize_text(text))
        marks = [mark for mark, regex in _NUMBER_REGEX.items() if regex.fullmatch(number)]
        if len(marks) == 1:
            votes[marks[0]] += count
    return "," if votes[","] > votes["."] else "." if votes["."] else None


def is_missing_marker(text: str) -> bool:
    """Return whether non-numeric `text` denotes a missing value, as opposed to a malformed number."""
    return classify_cell(text) is CellKind.STATUS or not any(map(str.isdigit, text))


def is_gap_word(text: str) -> bool:
    """Return whether `text` says only that no value was recorded, so that an estimate may replace it."""
    text = normalize_text(text).lower()
    return classify_cell(text) is CellKind.STATUS and not _is_state(text)


def _is_state(text: str) -> bool:
    return text not in _COLLECTION_STATES and bool(_STATE.fullmatch(text.replace("_", " ")))


def normalize_name(text: str) -> str:
    """Normalize Unicode and whitespace in a column name, and remove its formula escape."""
    return _FORMULA_ESCAPE.sub("", " ".join(unicodedata.normalize("NFC", text).split()), count=1)


def make_name_key(name: str) -> str:
    """Return a comparison key that ignores case, spacing and character width."""
    return re.sub(r"[\s_]", "", unicodedata.normalize("NFKC", name).casefold())


def is_time_name(name: str) -> bool:
    return bool(_TIME_NAME.fullmatch(make_name_key(name)))
