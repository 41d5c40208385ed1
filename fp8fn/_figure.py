"""Figures that need no pyplot, so that drawing changes no backend and no setting."""

import functools
import io
from typing import TYPE_CHECKING, Any

from fp8fn._text import printable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def new_figure(where: str, width: float, height: float) -> "Figure":
    """An empty figure of this size in inches, which a notebook shows as a picture."""
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError(f"{where} needs matplotlib. Run: pip install matplotlib") from error
    figure = Figure(figsize=(width, height), layout="constrained")
    # IPython learns to show figures only once pyplot has chosen a backend.
    vars(figure)["_repr_png_"] = functools.partial(_png, figure)
    return figure


def _png(figure: "Figure") -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", metadata={"Software": None})
    return file.getvalue()


def say(axes: Any, text: str) -> None:
    """A note in a panel that has nothing to show."""
    axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", va="center")
    axes.set(yticks=[], ylabel="")


def literal(text: str) -> str:
    """`text` such that matplotlib reads no formula and meets no control character in it."""
    return printable(text, keep="\n").replace("$", r"\$")
