"""Find a table's structure: its times, its quality columns, and the series that may be sensors."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from itnet.io.cells import CellKind
from itnet.io.columns import select_columns
from itnet.io.messages import format_list
from itnet.io.missing import QualityMasks, count_numeric_codes, read_quality_column
from itnet.io.numbers import BoolArray
from itnet.io.options import ReadOptions
from itnet.io.quality import MAX_CODE_COUNT, find_quality_columns
from itnet.io.raw_table import RawTable
from itnet.io.rows import find_data_rows
from itnet.io.series import Series, sample_table, split_long_table, split_per_tag_table, split_wide_table
from itnet.io.time_columns import ParsedTimes, parse_times
from itnet.io.time_fields import Samples, classify_time_column, find_time_fields


@dataclass
class Structure:
    series: list[Series]
    # Whether every series has the same rows.
    is_wide: bool
    # The raw rows that hold readings.
    is_data: BoolArray
    times: list[ParsedTimes]
    # The columns of times and of quality codes.
    auxiliary_indices: set[int] = field(default_factory=set)
    # By the index of the column that they describe.
    quality_masks: dict[int, QualityMasks] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def find_structure(raw_table: RawTable, options: ReadOptions, sensor_indices: Collection[int]) -> Structure:
    """`sensor_indices` are columns that the caller names as sensors, so that they have no other role."""
    samples = {} if raw_table.is_array and not options.time else sample_table(raw_table)
    # A pattern such as "T*" may also match the time column.
    named = {index for index in sensor_indices if index in samples and samples[index].kind is not CellKind.DATE}
    unnamed = {index: sample for index, sample in samples.items() if index not in named}
    targets = {} if options.is_simulation else _find_quality_targets(raw_table, samples, named)
    others = {index: sample for index, sample in samples.items() if index not in targets}
    structure = _split_table(raw_table, others, named, options)
    structure.auxiliary_indices = {*targets, *(index for times in structure.times for index in times.column_indices)}
    if not options.is_simulation:
        # A second timestamp in digits, such as the end of each interval, is not a sensor either.
        structure.auxiliary_indices |= {index for index in unnamed if classify_time_column(unnamed[index]) == "date"}
    for pattern in options.ignore:
        with suppress(ValueError):  # the pattern may name a tag; the reader reports one that matches nothing
            ignored = select_columns([pattern], raw_table.names, "--ignore")
            targets = {index: target for index, target in targets.items() if index not in ignored}
    _read_quality_columns(raw_table, structure, targets, options)
    return structure


def _find_quality_targets(raw_table: RawTable, samples: Samples, named: Collection[int]) -> dict[int, int | None]:
    return {
        index: target
        for index, target in find_quality_columns(samples, raw_table.names).items()
        if index not in named and count_numeric_codes(raw_table.columns[index], MAX_CODE_COUNT) <= MAX_CODE_COUNT
    }


def _split_table(raw_table: RawTable, samples: Samples, named: Collection[int], options: ReadOptions) -> Structure:
    has_tag_option = options.tag not in ((), ("none",))
    times = None
    if options.time != ("none",):
        requested = select_columns(options.time, raw_table.names, "--time")
        if len(requested) > 1 and (series := split_per_tag_table(raw_table, samples, options)):
            return _create_per_tag_structure(raw_table, series, has_tag_option)
        if unusable := [raw_table.names[index] for index in requested if index not in samples]:
            raise ValueError(f"--time: column {unusable[0]!r} contains no parsable dates")
        candidates = requested or [index for index in samples if index not in named]
        fields = find_time_fields({index: samples[index] for index in candidates}, bool(requested), options.date_order)
        times = parse_times(raw_table, fields, options) if fields else None
    if times is None:
        if has_tag_option or options.resample:
            raise ValueError(f"--{'tag' if has_tag_option else 'resample'} needs times; name their column with --time")
        is_data = find_data_rows(raw_table, None)
        return Structure(split_wide_table(raw_table, is_data, None), True, is_data, [])

    # A model that names several of the file's columns was fitted on the wide layout.
    if options.tag != ("none",) and not np.isnat(times.local).all() and (has_tag_option or len(named) < 2):
        others = {
            index: sample
            for index, sample in samples.items()
            if index not in times.column_indices and not classify_time_column(sample)
        }
        if long_table := split_long_table(raw_table, others, times, options):
            series, tag_indices = long_table
            note = f"one row for each reading, with tags in {' + '.join(raw_table.names[k] for k in tag_indices)}"
            return Structure(series, False, find_data_rows(raw_table, times), [times], notes=[note])
    if has_tag_option:
        raise ValueError("--tag: no column beside the tags and the times holds readings")
    if not options.time and (series := split_per_tag_table(raw_table, samples, options)):
        return _create_per_tag_structure(raw_table, series, has_tag_option)
    is_data = find_data_rows(raw_table, times)
    return Structure(split_wide_table(raw_table, is_data, times), True, is_data, [times])


def _create_per_tag_structure(raw_table: RawTable, series: list[Series], has_tag_option: bool) -> Structure:
    if has_tag_option:
        raise ValueError("--tag does not apply to a table with one time column for each tag")
    all_times = list({id(item.times): item.times for item in series if item.times}.values())
    is_data = np.any([~np.isnat(times.local) for times in all_times], axis=0)
    return Structure(series, False, is_data, all_times, notes=["a time column for each tag"])


def _read_quality_columns(
    raw_table: RawTable, structure: Structure, targets: dict[int, int | None], options: ReadOptions
) -> None:
    if options.good_quality and not targets:
        raise ValueError("--good-quality: no column holds quality codes")
    value_indices = {item.column_index for item in structure.series} - structure.auxiliary_indices
    is_long = not structure.is_wide and len(structure.times) == 1
    used, unused = [], []
    for index, target in targets.items():
        name = raw_table.names[index]
        # In a wide table, a lone "Quality" column may grade the product, not the readings.
        is_applicable = target is not None or is_long or len(value_indices) == 1 or options.good_quality
        masks = read_quality_column(raw_table.columns[index], name, options) if is_applicable else None
        if masks is None:
            unused.append(name)
            continue
        used.append(name)
        for value_index in value_indices if target is None else [target]:
            other = structure.quality_masks.get(value_index, masks)
            merged = QualityMasks(masks.is_missing | other.is_missing, masks.is_state | other.is_state)
            structure.quality_masks[value_index] = merged
    if used:
        structure.notes.append(f"quality codes in {format_list(used)}")
    if unused:
        structure.notes.append(
            f"codes in {format_list(unused)} were not applied; name the good ones with --good-quality"
        )
