"""A report as a table."""

import html
import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fp8fn._text import printable, tabulate
from fp8fn.numerics._advice import Record, loss_noise

_COLUMNS = ("amax", "scale", "flushed", "clipped", "ties", "SNR dB", "loss noise")
_SUMMARY = ("median SNR", "lowest SNR", "most flushed", "most clipped", "loss noise")


@dataclass(frozen=True)
class Table:
    """Text that shows as it is printed, in a terminal and in a notebook."""

    _text: str

    def __repr__(self) -> str:
        return self._text

    def _repr_html_(self) -> str:
        style = "max-height:40em;overflow:auto;white-space:pre"
        return f'<pre style="{style}">{html.escape(self._text)}</pre>'


def display_name(name: str) -> str:
    return printable(name) or "(root)"


def details(layers: Sequence[list[Record]], labels: Mapping[str, str]) -> str:
    """A line for each record of each layer. `labels` has short names for some recipes."""
    rows = [row for records in layers for row in _rows(records, labels)]
    header = ("layer", "tensor", "recipe", *_COLUMNS, "worst expert")
    width = len(header) - all("expert" not in records[0] for records in layers)
    return tabulate(header[:width], [row[:width] for row in rows], names=3)


def _rows(records: list[Record], labels: Mapping[str, str]) -> Iterator[list[str]]:
    for record in records:
        own = record["active"]  # which comes first, so the lines below it need no names
        if own or record["calls"]:  # a tensor that did not occur needs only one line
            yield [
                display_name(record["layer"]) if record is records[0] else "",
                record["tensor"] if own else "",
                labels.get(record["recipe"], record["recipe"]),
                (_number(record["amax"], ".3g") if record["calls"] else "not seen") if own else "",
                _number(record["scale"], ".3g"),
                _share(record["flushed"]),
                _share(record["clipped"]),
                _share(record["ties"] if record["tensor"] == "weight" else None),
                _number(record["snr"], ".1f"),
                _share(record["loss_noise"]),
                _number(record["expert"], "d") if "expert" in record else "",
            ]


def summary(views: Mapping[str, Mapping[str, list[Record]]], labels: Mapping[str, str]) -> str:
    """A line for each recipe, from the records of all layers under it."""
    rows = []
    for label, view in views.items():
        records = [record for layer in view.values() for record in layer]
        finite = [r for r in records if r["calls"] and math.isfinite(r["amax"])]
        snrs = [record["snr"] for record in finite]
        known = any(record["loss_noise"] is not None for record in records)
        row = [
            labels.get(label, label),
            _number(statistics.median_low(snrs) if snrs else None, ".1f"),
            _number(min(snrs, default=None), ".1f"),
            _share(max((record["flushed"] for record in finite), default=None)),
            _share(max((record["clipped"] for record in finite), default=None)),
            _share(loss_noise(records) if known else None),
        ]
        rows.append(row)
    return tabulate(("recipe", *_SUMMARY), rows)


def _number(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _share(value: float | None) -> str:
    if value is None or value == 0 or not math.isfinite(value):
        return _number(value, "g")
    return "<0.01%" if value < 1e-4 else f"{value:.2%}" if value < 100 else f"{100 * value:.1e}%"
