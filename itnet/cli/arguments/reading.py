"""The options that control how a table or a stream is read."""

import codecs
from argparse import ArgumentParser, ArgumentTypeError, _ActionsContainer

from itnet.cli.arguments.common import LIST_ARGUMENT, parse_positive_int


def add_table_options(parser: ArgumentParser, columns: bool = True) -> None:
    group = parser.add_argument_group("reading the table (by default its layout is detected; NAME may contain * and ?)")
    add_syntax_options(group)
    if columns:
        group.add_argument("--columns", metavar="NAME", help="use only these columns as sensors", **LIST_ARGUMENT)
    group.add_argument(
        "--ignore", metavar="NAME", help="copy these columns to the output without using them", **LIST_ARGUMENT
    )
    group.add_argument(
        "--header", type=_parse_header, metavar="ROW", help="the row of names, counted from 1, or 'none'"
    )
    group.add_argument(
        "--tag",
        metavar="NAME",
        help="the columns that name each row's sensor in a long table, or 'none'",
        **LIST_ARGUMENT,
    )
    group.add_argument("--resample", metavar="STEP", help="align the readings on a grid, such as 30s, 10min or 1h")
    group.add_argument("--keep-sentinels", action="store_true", help="read codes such as -9999 and 99.0 as numbers")
    group.add_argument("--sheet", metavar="NAME", help="the sheet of a workbook")


def add_syntax_options(group: _ActionsContainer) -> None:
    group.add_argument(
        "--na-values", metavar="VALUE", help="numbers or text that mark a gap, such as -999", **LIST_ARGUMENT
    )
    group.add_argument("--separator", type=_parse_separator, metavar="MARK", help="one character, 'tab' or 'space'")
    group.add_argument("--decimal", type=_parse_decimal, metavar="{point,comma}", help="the decimal mark")
    group.add_argument(
        "--encoding", type=_parse_encoding, metavar="NAME", help="such as cp1252 (default: utf-8 or utf-16)"
    )
    group.add_argument(
        "--time", metavar="NAME", help="the time column, or date and time columns, or 'none'", **LIST_ARGUMENT
    )
    group.add_argument("--date-order", choices=["dmy", "mdy", "ymd"], help="how to read a date such as 01/02/03")
    group.add_argument(
        "--year", type=parse_positive_int, metavar="YYYY", help="the first row's year, if times lack one"
    )
    group.add_argument(
        "--good-quality", metavar="CODE", help="the codes of good readings in quality columns", **LIST_ARGUMENT
    )


def _parse_header(text: str) -> int:
    return 0 if text == "none" else parse_positive_int(text)


def _parse_separator(text: str) -> str:
    mark = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}.get(text, text)
    if len(mark) != 1 or not mark.isascii() or mark.isalnum() or mark in '"\r\n.+-':
        raise ArgumentTypeError(f"expected one punctuation mark, 'tab' or 'space', not {text!r}")
    return mark


def _parse_decimal(text: str) -> str:
    mark = {"point": ".", "comma": ","}.get(text, text)
    if mark not in (".", ","):
        raise ArgumentTypeError(f"expected 'point' or 'comma', not {text!r}")
    return mark


def _parse_encoding(text: str) -> str:
    try:
        return codecs.lookup(text).name
    except LookupError:
        raise ArgumentTypeError(f"unknown encoding {text!r}") from None
