"""The rows of Parquet and CSV files, read by pyarrow."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any

from fp8fn.cli import UserError
from fp8fn.cli.data.files import DataFile, scratch_file
from fp8fn.cli.data.records import FIELDS, RECORD_LIMIT, names_a_kind, too_large, unknown_kind

Rows = Iterator[tuple[str, object]]

_BATCH_BYTES = 2**20
_DELIMITERS = ",\t;|"
_NO_DELIMITER = "\x1f"  # one column does not show which it is, and needs none
_HEADER_WITHIN = 20  # lines: a title may stand above it
_LAST_CELL = "\0"  # in no text file


def read_parquet(file: DataFile) -> Rows:
    import pyarrow
    import pyarrow.parquet

    with contextlib.ExitStack() as stack:
        source: Any = stack.enter_context(file.path.open("rb"))
        if source.read(4) != b"PAR1":  # gzipped, and pyarrow seeks
            source = stack.enter_context(scratch_file())
            source.writelines(file.blocks(_BATCH_BYTES))
        try:
            table = pyarrow.parquet.ParquetFile(source, buffer_size=_BATCH_BYTES, pre_buffer=False)
            names, number = table.schema_arrow.names, 0
            if not names_a_kind(names):
                raise unknown_kind(file.name, names)
            columns = [name for name in names if name.strip().lower() in FIELDS]
            for group in range(table.num_row_groups):
                sizes = table.metadata.row_group(group)
                rows = _BATCH_BYTES * sizes.num_rows // max(sizes.total_byte_size, 1)
                # The size in the file says little about a column of repeated values.
                rows = max(1, min(rows, 64))
                for batch in table.iter_batches(rows, [group], columns, use_threads=False):
                    is_large = batch.nbytes > RECORD_LIMIT
                    for row in batch.to_pylist():
                        where = f"{file.name}, row {(number := number + 1)}"
                        if is_large and sum(len(str(x)) for x in row.values()) > RECORD_LIMIT:
                            raise too_large(where)
                        yield where, {name: _without_nulls(x) for name, x in row.items()}
                    file.share_read = number / table.metadata.num_rows
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            raise UserError(f"cannot read {file.name} as Parquet: {_one_line(error)}") from None


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all the others in its column, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None}
    if isinstance(value, list) and value and not isinstance(value[0], int):
        return [_without_nulls(x) for x in value]
    return value


def is_table(head: str) -> bool:
    """Whether the start of a file that is not named as CSV is a header with rows below it."""
    head = head.lstrip("\n")
    if re.match(r'"?(messages|conversations|input_ids)"?\n"?\[', head):
        return True
    for delimiter in _DELIMITERS:
        rows = csv.reader(io.StringIO(head[: csv.field_size_limit()]), delimiter=delimiter)
        names, *below = list(itertools.islice(filter(None, rows), 4)) or [[]]
        widths = {len(row) for row in below[:-1] or below}  # the last may be cut
        if len(names) > 1 and widths == {len(names)}:
            are_words = all(re.fullmatch(r"[A-Za-z_][\w.]*", name, re.ASCII) for name in names)
            if names_a_kind(names) or (are_words and len(below) > 1):
                return True
    return False


def read_csv(file: DataFile, head: str, blocks: Iterator[str]) -> Rows:
    """Each row that is not blank. Cells stay strings."""
    start, delimiter, names = _header(file, head)
    is_spaced = len(names) > 1 and all(name.startswith(" ") for name in names[1:])  # as in "a, b"
    columns = {i: name for i, name in enumerate(names) if name.strip().lower() in FIELDS}
    if len({name.strip().lower() for name in columns.values()}) < len(columns):
        raise UserError(f"{file.name} has two columns of one name: {', '.join(columns.values())}.")
    with scratch_file() as copy:
        copy.write(next(blocks)[start:].encode())
        copy.writelines(block.encode() for block in blocks)
        # pyarrow lets a quote that is never closed take the rest of the file, and so this row.
        copy.write(f"\n{delimiter.join([_LAST_CELL] * len(names))}\n".encode())
        copy.flush()
        number, read, total = 0, 0, copy.tell()
        for row in _csv_rows(file.name, copy.name, delimiter, len(names)):
            where, cells = f"{file.name}, row {(number := number + 1)}", [row[i] for i in columns]
            if row[0] == _LAST_CELL:
                return
            if any(_LAST_CELL in cell for cell in row):
                break
            if (size := sum(map(len, cells))) > RECORD_LIMIT:
                raise too_large(where)
            file.share_read = (read := read + size) / total
            is_header = len(names) > 1 and row == names  # of a joined file
            if any(map(str.strip, cells)) and not is_header:
                if is_spaced:
                    cells = [_unspaced(row[i], where) if i else row[i] for i in columns]
                yield where, dict(zip(columns.values(), cells, strict=True))
    raise UserError(f"{file.name}, row {number}: a quote is never closed.")


def _unspaced(cell: str, where: str) -> str:
    if cell.startswith(' "'):
        raise UserError(f"{where}: a space stands before the quote that opens a cell. Remove it.")
    return cell.removeprefix(" ")


def _header(file: DataFile, head: str) -> tuple[int, str, list[str]]:
    """Where the rows start, the delimiter, and the names of the columns."""
    lines = head.split("\n")[:_HEADER_WITHIN]
    splits = [
        (number, delimiter, next(csv.reader([line[:10_000]], delimiter=delimiter)))
        for number, line in enumerate(lines)
        for delimiter in ("\t" if file.suffix == ".tsv" else "") + _DELIMITERS
        if line.strip()
    ]
    for number, delimiter, names in splits:
        above = [cells for earlier, same, cells in splits if earlier < number and same == delimiter]
        # A title has fewer cells than the header. Otherwise this is a row, and no header.
        is_first = all(
            sum(map(bool, cells)) < len(names) or cells[0][:4] == "sep=" for cells in above
        )
        if is_first and names_a_kind(names):
            if any(line.strip() and not line.startswith("sep=") for line in lines[:number]):
                file.notes.append(f"has its header in line {number + 1}, and is read from there")
            start = sum(len(line) + 1 for line in lines[: number + 1])
            return start, delimiter if len(names) > 1 else _NO_DELIMITER, names
    first = sorted((names for number, _, names in splits if number == splits[0][0]), key=len)
    raise unknown_kind(f"{file.name}, a table", first[-1] if first else [])


def _csv_rows(name: str, path: str, delimiter: str, width: int) -> Iterator[list[str]]:
    import pyarrow
    import pyarrow.csv

    def on_misfit(row: Any) -> str:
        misfits.append(row)
        return "error" if row.text.strip(f" \t{delimiter}") else "skip"

    misfits: list[Any] = []
    parsing = pyarrow.csv.ParseOptions(
        delimiter=delimiter, newlines_in_values=True, invalid_row_handler=on_misfit
    )
    names, done = list(map(str, range(width))), 0
    converting = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pyarrow.string()))
    # A row must fit a block, and pyarrow reads many blocks ahead, so they are small at first.
    for size in (_BATCH_BYTES, 4 * RECORD_LIMIT):
        reading = pyarrow.csv.ReadOptions(use_threads=False, block_size=size, column_names=names)
        try:
            with pyarrow.csv.open_csv(path, reading, parsing, converting) as batches:
                rows = (list(row.values()) for batch in batches for row in batch.to_pylist())
                for cells in itertools.islice(rows, done, None):
                    done += 1
                    yield cells
            return
        except pyarrow.ArrowException as error:
            if misfits and (row := misfits[-1]).text.strip(f" \t{delimiter}"):
                raise UserError(
                    f"{name}, row {row.number}: the header has {width} cells, but this row has "
                    f"{row.actual_columns}: {row.text.splitlines()[0][:40]}. Check its quotes."
                ) from None
            if not re.search("straddl|Empty CSV file or block", str(error)):
                raise UserError(f"cannot read {name} as CSV: {_one_line(error)}") from None
    raise too_large(f"{name}, row {done + 1}")


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:200]
