"""Read and write tables, as files and as streams. `read_table` is the public entry point.

A file passes through these modules in order:

1. ``loaders`` (with ``compression``, ``delimited``, ``layout`` and ``repeated_headers``) makes a `RawTable` of cells.
2. ``structure`` finds the times (``time_fields``, ``time_columns``), the ``quality`` columns, the ``rows`` of data, and
   the ``series`` of a wide or a long table.
3. ``reader`` parses the ``numbers``, chooses the sensors (``roles``), marks what is ``missing``, aligns series on a
   ``grid`` if their times differ, and returns a `ParsedTable`.
4. ``writer`` applies repairs to the raw cells, so that the others keep their text; ``output_formats`` saves them.

``stream`` parses one line at a time with the same ``cells``, ``layout``, ``time_fields``, ``timestamps`` and
``quality``. It must work without pyarrow, so those modules never need it.
"""

lazy from itnet.io.options import ReadOptions
lazy from itnet.io.parsed_table import ParsedTable
lazy from itnet.io.reader import read_table

__all__ = ["ParsedTable", "ReadOptions", "read_table"]
