"""Figures from plain arrays. They use no global state of matplotlib's, so any thread may draw."""

from collections.abc import Mapping, Sequence
from functools import cache
from math import ceil

import numpy as np
from matplotlib import font_manager
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from numpy.typing import ArrayLike

from seqloom.utils.console import say

Curve = tuple[Sequence[float], Sequence[float]]

_FONT = "DejaVu Sans"  # matplotlib's own
_MAX_LABELS = 60  # on an axis. Drawing takes time and memory in proportion to their square


def curves(panels: Mapping[str, Mapping[str, Curve]]) -> Figure:
    """A panel for each title, with a line for each label."""
    labels = list(dict.fromkeys(label for lines in panels.values() for label in lines))
    figure, axes = _panels(len(panels), 4.4, 3.2)
    shown = {}
    for each, (title, lines) in zip(axes, panels.items(), strict=True):
        for label, (steps, values) in lines.items():
            style = {
                "color": f"C{labels.index(label) % 10}",
                "marker": "o" if len(steps) <= 30 else "",
                "markersize": 3,
            }
            [shown[label]] = each.plot(steps, values, linewidth=1.4, **style)  # type: ignore[arg-type]
        each.set(title=title, xlabel="update")
        each.grid(alpha=0.3)
        each.spines[["top", "right"]].set_visible(False)
    if len(labels) > 1:
        texts, fonts = _drawable(labels)
        legend = figure.legend(
            [shown[label] for label in labels], texts, loc="outside lower center", ncols=4, prop={"family": fonts}
        )
        for text in legend.get_texts():
            text.set_parse_math(False)
    return figure


def heatmaps(
    panels: Mapping[str, tuple[ArrayLike, Sequence[str], Sequence[str]]], rows: str, columns: str, largest: float = 1
) -> Figure:
    """Each panel has its values from 0 to `largest`, and the labels of its rows and of its columns."""
    shapes = [np.shape(values) for values, *_ in panels.values()]
    tallest = max(shape[0] for shape in shapes)
    widest = max(shape[1] for shape in shapes)
    is_large = max(tallest, widest) > _MAX_LABELS
    figure, axes = _panels(len(panels), 2.2 + 0.26 * min(widest, _MAX_LABELS), 1.9 + 0.26 * min(tallest, _MAX_LABELS))
    for each, (title, (values, *sides)) in zip(axes, panels.items(), strict=True):
        each.imshow(np.asarray(values), cmap="Blues", vmin=0, vmax=largest, aspect="auto" if is_large else "equal")
        for axis, labels, angle in zip((each.yaxis, each.xaxis), sides, (0, 90), strict=True):
            every = max(1, ceil(len(labels) / _MAX_LABELS))
            texts, fonts = _drawable(labels[::every])
            axis.set_ticks(range(0, len(labels), every), texts, rotation=angle, fontfamily=fonts, parse_math=False)
        each.set(title=title, ylabel=rows, xlabel=columns)
    return figure


def signed_table(values: ArrayLike, title: str, rows: str, columns: str) -> Figure:
    figure, [axes] = _panels(1, 8, 4.5)
    values = np.asarray(values)
    largest = float(np.abs(values).max())
    image = axes.imshow(values, cmap="RdBu_r", vmin=-largest, vmax=largest, aspect="auto", interpolation="nearest")
    axes.set(title=title, ylabel=rows, xlabel=columns)
    figure.colorbar(image)
    return figure


def _panels(count: int, width: float, height: float) -> tuple[Figure, list[Axes]]:
    columns = 2 if count == 4 else min(count, 3)
    rows = ceil(count / columns)
    figure = Figure(figsize=(columns * width, rows * height), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _drawable(labels: Sequence[str]) -> tuple[list[str], list[str]]:
    """The labels, and the fonts that they need. A character that no font has is written as its code."""
    fonts = {character: _font_with(character) for label in labels for character in label}
    texts = ["".join(each if fonts[each] else ascii(each)[1:-1] for each in label) for label in labels]
    return texts, list(dict.fromkeys([_FONT, *filter(None, fonts.values())]))


@cache
def _font_with(character: str) -> str | None:
    if font_manager.get_font(font_manager.findfont(_FONT)).get_char_index(ord(character)):
        return _FONT
    for path, font in _installed_fonts().items():
        if font.get_char_index(ord(character)):
            return _register(path)
    _advise_a_font()
    return None


@cache
def _installed_fonts() -> dict[str, FT2Font]:
    """The system's fonts by path. They are not read from matplotlib's cache, which never learns of a new font."""
    fonts = {}
    for path in sorted(font_manager.findSystemFonts(), key=lambda path: ("bold" in path.lower(), path)):
        try:
            font = FT2Font(path)
        except (OSError, RuntimeError):
            continue
        if font.scalable:
            fonts[path] = font
    return fonts


@cache
def _register(path: str) -> str:
    font_manager.fontManager.addfont(path)
    return _installed_fonts()[path].family_name


@cache
def _advise_a_font() -> None:
    say("No installed font has some of a picture's characters, so it shows their codes. Try the Noto fonts")
