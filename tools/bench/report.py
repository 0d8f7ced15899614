"""Writes the results as Markdown, JSON and one plot for each measure."""

import html
import json
import math
import statistics
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement

from columns import Column
from measure import Results

_ROW = 22
_LEFT, _BARS, _RIGHT = 170, 380, 190
_COLOURS = {"local": "#666666", "bare tcp": "#666666", "tcp": "#0072b2", "shm": "#0072b2", "verbs": "#0072b2"}
_OTHER_COLOUR = "#e69f00"


def _number(value: float) -> str:
    return f"{value:.{max(0, 2 - math.floor(math.log10(value)))}f}" if value > 0 else "0"


def _spread(values: list[float]) -> str:
    return f"{_number(statistics.median(values))} ({_number(min(values))} to {_number(max(values))})"


def _cell(words: str) -> str:
    return html.escape(words, quote=False).replace("|", "\\|")


def markdown(results: Results) -> str:
    """One table for each delay. A cell is the median of the rounds, with the least and the most."""
    columns = list(dict.fromkeys(column for by_column in results.samples.values() for column in by_column))
    tables = []
    for delay_ms in sorted({column.delay_ms for column in columns}):
        shown = [column for column in columns if column.delay_ms == delay_ms]
        rows = [[f"+{delay_ms:g} ms" if delay_ms else "No added delay", *(_cell(column.name) for column in shown)]]
        for measure, by_column in results.samples.items():
            if any(column in by_column for column in shown):
                rows.append([measure, *(_spread(by_column[column]) if column in by_column else "" for column in shown)])
        widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
        rows.insert(1, ["-" * width for width in widths])
        tables.append("".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in rows))
    return "\n".join(tables)


def _plot(title: str, by_column: dict[Column, list[float]]) -> Element:
    """A dot at each median and a line over the rounds, on a logarithmic axis."""
    everything = [max(value, 1e-9) for values in by_column.values() for value in values]
    low, high = math.floor(math.log10(min(everything))), math.floor(math.log10(max(everything))) + 1
    bottom = _ROW * (len(by_column) + 2)
    size = {"width": str(_LEFT + _BARS + _RIGHT), "height": str(bottom + _ROW)}
    svg = Element(
        "svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": "sans-serif", "font-size": "12", **size}
    )

    def draw(tag: str, words: str | None = None, **attributes: float | str) -> None:
        SubElement(svg, tag, {name.replace("_", "-"): str(value) for name, value in attributes.items()}).text = words

    def x_of(value: float) -> float:
        return round(_LEFT + _BARS * (math.log10(max(value, 1e-9)) - low) / (high - low), 1)

    draw("rect", width="100%", height="100%", fill="white")
    draw("text", title, x=8, y=18, font_weight="bold")
    for tick in (10.0**power for power in range(low, high + 1)):
        draw("line", x1=x_of(tick), x2=x_of(tick), y1=_ROW + 8, y2=bottom - 8, stroke="#dddddd")
        draw("text", f"{tick:g}", x=x_of(tick), y=bottom + 8, text_anchor="middle")
    for place, (column, values) in enumerate(by_column.items(), 2):
        y, colour = _ROW * place, _COLOURS.get(column.name, _OTHER_COLOUR)
        name = f"{column.name} +{column.delay_ms:g} ms" if column.delay_ms else column.name
        draw("text", name, x=_LEFT - 10, y=y + 4, text_anchor="end")
        draw("line", x1=x_of(min(values)), x2=x_of(max(values)), y1=y, y2=y, stroke=colour, stroke_width=2)
        draw("circle", cx=x_of(statistics.median(values)), cy=y, r=4, fill=colour)
        draw("text", _spread(values), x=_LEFT + _BARS + 10, y=y + 4)
    return svg


def write(results: Results, folder: Path, where: str) -> None:
    (folder / "results.md").write_text(f"Measured {where}.\n\n{markdown(results)}")
    records = [
        {"measure": measure, "column": column.name, "delay_ms": column.delay_ms, "rounds": values}
        for measure, by_column in results.samples.items()
        for column, values in by_column.items()
    ]
    (folder / "results.json").write_text(json.dumps({"where": where, "results": records}, indent=1) + "\n")
    for measure, by_column in results.samples.items():
        ElementTree(_plot(f"{measure}, {where}", by_column)).write(folder / f"{measure}.svg", encoding="utf-8")
