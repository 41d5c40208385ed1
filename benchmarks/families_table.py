"""The results of benchmarks/families.py as Markdown."""

import re
import textwrap
from collections import Counter
from typing import Any

import transformers

Row = dict[str, Any]
OUTCOMES = ["runs", "refused", "wrong", "crashed"]


def tables(rows: list[Row], axes: list[str]) -> str:
    built = [row for row in rows if "ordinary" in row]
    ordinary = [row for row in built if row["ordinary"]]
    parts = [
        f"With transformers {transformers.__version__}, {len(built)} of {len(rows)} types could be "
        f"built and run on tokens alone, and {len(ordinary)} of those have ordinary attention.",
        _counts(built, ordinary, axes),
        *_by_type(built, axes),
    ]
    if missing := [row["type"] for row in rows if row not in built]:
        parts.append(f"Not built: {', '.join(missing)}.")
    return "\n\n".join(part if "\n" in part else textwrap.fill(part, 100) for part in parts)


def _counts(built: list[Row], ordinary: list[Row], axes: list[str]) -> str:
    lines = ["| Axis | Run | Refused | Wrong | Crashed | Run, of those with ordinary attention |"]
    lines.append("|---|" + "--:|" * 5)
    for axis in axes:
        counts = Counter(row[axis][0] for row in built)
        running = sum(row[axis][0] == "runs" for row in ordinary)
        cells = [
            *(counts[x] for x in OUTCOMES),
            f"{running} ({running / (len(ordinary) or 1):.0%})",
        ]
        lines.append(f"| `{axis}` | {' | '.join(map(str, cells))} |")
    return "\n".join(lines)


def _by_type(built: list[Row], axes: list[str]) -> list[str]:
    """Types with the same outcomes share a line, and refusals with the same cause a number."""
    causes: dict[str, int] = {}
    alike: dict[tuple[str, ...], list[str]] = {}
    for row in built:
        cells = tuple(_cell(*row[axis], causes) for axis in axes)
        alike.setdefault(cells, []).append(row["type"] + "*" * (not row["ordinary"]))
    lines = [
        f"| Types | {' | '.join(f'`{axis}`' for axis in axes)} |",
        "|---" * len(axes) + "|---|",
    ]
    for cells, names in sorted(alike.items(), key=lambda item: -len(item[1])):
        lines.append(f"| {', '.join(names).replace('*', '†')} | {' | '.join(cells)} |")
    return ["\n".join(lines), "\n".join(f"{n}. {cause}" for cause, n in causes.items())]


def _cell(outcome: str, note: str, causes: dict[str, int]) -> str:
    if outcome != "runs":
        word = "no" if outcome == "refused" else f"**{outcome}**"
        return f"{word} ({causes.setdefault(_cause(note), len(causes) + 1)})"
    marks = {
        "A": re.search(r"whole: .*(\b[qo]_proj|qkv|query|out_proj|attention_out)", note),
        "T": "does not shard the tokens" in note,
        "L": "other loss" in note,
    }
    return " ".join(["yes", *(mark for mark, applies in marks.items() if applies)])


def _cause(message: str) -> str:
    """The first sentence of an error, without the names that would tell one type from another."""
    cause = re.split(r"\. ", message.partition(": ")[2])[0].rpartition("because ")[2]
    for words in ("a module", "another", "a third"):
        cause = re.sub(r"'\w*\.[\w.]*'(, a \w+,)?", words, cause, count=1)
    cause = cause.replace("their linear", "its linear")
    return cause[:1].upper() + cause[1:].rstrip(".") + "."
