"""Draws cards side by side as a contact sheet. All lengths are in inches, and measured from the top left."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from h5convert.commands.show.panels import Card, Panel
from h5convert.common.words import printable, some
from h5convert.events import Listener

_DPI = 130
_SHEET_WIDTH = 11.0
_MARGIN = 0.25
_TITLE = 0.32
_CARD_GAP = 0.2
_PANEL_GAP = 0.06
_CAPTION_GAP = 0.02
_PANEL_HEIGHT = 1.5
_LINES_WIDTH = 3.2
_TICKS_LEFT = 0.46  # of that width
_TICKS_BELOW = 0.2  # of the panel's height
_WORDS_WIDTH = 3.2  # of a card without panels
_TEXT_LINE = 0.165
_CHARACTER = 0.062  # the mean width of one, in the captions' font

_ORDER = ["colour", "grey", "heat", "classes", "lines"]  # of the panels of a card
_MOST_PANELS = 4
_MOST_CAPTIONS = 6
_MOST_LINES_OF_A_CAPTION = 4

_INK = "#1f2430"
_FAINT = "#7a8190"
_PAPER = "#f3f4f7"
_PALETTE = ["#3b6fd4", "#e8833a", "#2fa37a", "#d44f6a", "#8a63c9", "#d9b23a", "#3fb1cf", "#94705a"]
_NO_CLASS = "#22252d"  # class 0, which is mostly the background
_STYLE = {"text.parse_math": False, "font.size": 8, "text.color": _INK}


class _PanelPlace(NamedTuple):
    """The place of one field in every card."""

    field: str
    left: float
    width: float


class _Line(NamedTuple):
    """One line of a caption."""

    key: str  # the field's name, on its first line
    text: str


def draw_sheet(cards: Sequence[Card], title: str, listener: Listener) -> bytes:
    """Draw cards side by side, and return the sheet as a PNG file."""
    slots = _slots(cards, listener)
    card_width = slots[-1].left + slots[-1].width if slots else _WORDS_WIDTH
    panels_height = _PANEL_HEIGHT if slots else 0
    captions = [_caption(card, card_width) for card in cards]
    has_headings = len(slots) > 1 or any(panel.part for card in cards for panel in card.panels.values())
    heading_height = _TEXT_LINE if has_headings else 0
    card_height = heading_height + panels_height + _TEXT_LINE * max(map(len, captions), default=0)

    columns = _columns(len(cards), card_width)
    rows = math.ceil(len(cards) / columns)
    width = 2 * _MARGIN + max(columns * (card_width + _CARD_GAP) - _CARD_GAP, 1.3 * _CHARACTER * len(title))
    height = 2 * _MARGIN + _TITLE + rows * (card_height + _CARD_GAP) - _CARD_GAP

    # The user's own style is set aside, and a character that the font lacks is drawn as a box with no complaint.
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings(action="ignore"):
        sheet = _Sheet(width, height)
        sheet.write(_MARGIN, _MARGIN - 0.05, printable(title), size=9.5, weight="bold")
        listener.begin("drawing", len(cards), "sample")
        for number, (card, caption) in enumerate(zip(cards, captions, strict=True)):
            row, column = divmod(number, columns)
            left = _MARGIN + column * (card_width + _CARD_GAP)
            top = _MARGIN + _TITLE + row * (card_height + _CARD_GAP)
            for slot in slots:
                if slot.field in card.panels:
                    sheet.draw_panel(card.panels[slot.field], slot, left, top + heading_height, has_headings)
            sheet.write_caption(card.sample_index, caption, left, top + heading_height + panels_height)
            listener.advance(1)
        return sheet.png()


def _slots(cards: Sequence[Card], listener: Listener) -> list[_PanelPlace]:
    first_panels: dict[str, Panel] = {}
    for card in cards:
        for field, panel in card.panels.items():
            first_panels.setdefault(field, panel)
    fields = sorted(first_panels, key=lambda field: _ORDER.index(first_panels[field].style))
    if len(fields) > _MOST_PANELS:
        listener.note(f"the sheet has no room for {some(fields[_MOST_PANELS:])}; choose fields with -f")
    slots = []
    left = 0.0
    for field in fields[:_MOST_PANELS]:
        slots.append(_PanelPlace(field, left, _width_of(first_panels[field])))
        left += slots[-1].width + _PANEL_GAP
    return slots


def _width_of(panel: Panel) -> float:
    if panel.style == "lines":
        return _LINES_WIDTH
    height, width = panel.values.shape[:2]
    return _PANEL_HEIGHT * min(max(float(width / height), 1), 2)


def _columns(cards: int, card_width: float) -> int:
    """Return how many cards go in a row: as many as fit, or a few less if that fills the last row."""
    most = max(1, int((_SHEET_WIDTH - 2 * _MARGIN + _CARD_GAP) / (card_width + _CARD_GAP)))
    rows = max(1, math.ceil(cards / most))
    return max(1, math.ceil(cards / rows))


def _caption(card: Card, card_width: float) -> list[_Line]:
    """Return the lines below a card. There is at least one, which also holds the sample's number."""
    room = int(card_width / _CHARACTER)
    number_room = len(f"#{card.sample_index}   ")
    lines: list[_Line] = []
    for field, summary in list(card.captions.items())[:_MOST_CAPTIONS]:
        key = "" if len(card.captions) == 1 and not summary[0].isdigit() else _shortened(field, room // 2)
        indent = len(key) + (0 if lines else number_room)
        wrapped = textwrap.wrap(
            printable(summary),
            room,
            initial_indent=" " * min(indent, room - 4),
            max_lines=_MOST_LINES_OF_A_CAPTION,
            placeholder=" ...",
        )
        lines.append(_Line(key, wrapped[0].strip()))
        lines += [_Line("", text) for text in wrapped[1:]]
    if len(card.captions) > _MOST_CAPTIONS:
        lines.append(_Line(f"and {len(card.captions) - _MOST_CAPTIONS:,} more fields", ""))
    return lines or [_Line("", "")]


def _shortened(name: str, room: int) -> str:
    """Shorten a name from its start, since its end says most."""
    name = printable(name)
    return name if len(name) <= room else "..." + name[3 - room :]


class _Sheet:
    def __init__(self, width: float, height: float) -> None:
        self._figure = Figure(figsize=(width, height), dpi=_DPI)
        FigureCanvasAgg(self._figure)  # without one, each text that is measured keeps a whole picture of its own
        self._width = width
        self._height = height

    def png(self) -> bytes:
        buffer = io.BytesIO()
        self._figure.savefig(buffer, format="png", metadata={"Software": None})
        return buffer.getvalue()

    def write(self, left: float, top: float, text: str, **style: Any) -> Any:
        baseline = top + 0.8 * _TEXT_LINE
        return self._figure.text(left / self._width, 1 - baseline / self._height, text, va="baseline", **style)

    def write_caption(self, index: int, lines: Sequence[_Line], left: float, top: float) -> None:
        for number, line in enumerate(lines):
            line_top = top + _CAPTION_GAP + number * _TEXT_LINE
            key = f"#{index}  {line.key}".rstrip() if number == 0 else line.key
            key_width = 0.0
            if key:
                written = self.write(left, line_top, key, color=_FAINT)
                key_width = written.get_window_extent().width / _DPI + _CHARACTER
            self.write(left + key_width, line_top, line.text)

    def draw_panel(self, panel: Panel, slot: _PanelPlace, card_left: float, top: float, with_heading: bool) -> None:
        left = card_left + slot.left
        width = slot.width
        height = _PANEL_HEIGHT
        if panel.style == "lines":
            left += _TICKS_LEFT
            width -= _TICKS_LEFT
            height -= _TICKS_BELOW
        if with_heading:
            heading = _shortened(slot.field + panel.part, int(1.2 * width / _CHARACTER))
            self.write(left, top - _TEXT_LINE - _CAPTION_GAP, heading, color=_FAINT, size=7)
        bottom = self._height - top - height
        axes = self._figure.add_axes(
            (left / self._width, bottom / self._height, width / self._width, height / self._height)
        )
        if panel.style == "lines":
            _draw_lines(axes, panel)
        else:
            _draw_picture(axes, panel)


def _draw_lines(axes: Axes, panel: Panel) -> None:
    steps = np.linspace(0, panel.length - 1, len(panel.values))
    axes.set_prop_cycle(color=_PALETTE)
    axes.plot(steps, panel.values, linewidth=0.9 if len(steps) < 500 else 0.6)
    axes.set_xlim(0, panel.length - 1)
    axes.set_facecolor(_PAPER)
    axes.xaxis.set_major_locator(MaxNLocator(4, integer=True))
    axes.yaxis.set_major_locator(MaxNLocator(3))
    axes.yaxis.set_major_formatter("{x:.6g}")
    axes.tick_params(length=0, pad=2, labelsize=6.5, labelcolor=_FAINT)
    axes.spines[:].set_visible(False)


def _draw_picture(axes: Axes, panel: Panel) -> None:
    height, width = panel.values.shape[:2]
    is_sliver = max(height, width) > 4 * min(height, width)
    shown: dict[str, Any] = {"aspect": "auto" if is_sliver else "equal"}
    if panel.style == "colour":
        axes.imshow(panel.values, **shown)
    elif panel.style == "classes":
        # A class has the same colour in every sample.
        colours = np.where(panel.values > 0, (panel.values - 1) % len(_PALETTE) + 1, 0)
        colour_map = ListedColormap([_NO_CLASS, *_PALETTE])
        axes.imshow(colours, cmap=colour_map, vmin=-0.5, vmax=len(_PALETTE) + 0.5, interpolation="nearest", **shown)
    else:
        low, high = _value_range(panel.values)
        base = matplotlib.colormaps["gray" if panel.style == "grey" else "viridis"]
        axes.imshow(panel.values, cmap=base.with_extremes(bad=_PAPER), vmin=low, vmax=high, **shown)
    axes.set_anchor("SW")
    axes.set_axis_off()


def _value_range(values: np.ndarray[Any, Any]) -> tuple[float, float]:
    """Return the limits of the colour scale.

    The extremes are left out, or one hot pixel would turn all others black.
    """
    finite = values[np.isfinite(values)]
    if not finite.size:
        return 0, 1
    low, high = np.percentile(finite, [0.5, 99.5])
    if low == high:
        return finite.min(), finite.max()
    return low, high
