"""Draws the first table of docs/performance.md as docs/speed-up.svg.

It reads the columns Workload, Speed-up and Target, as `./run bench` prints them.
"""

import argparse
import html
import itertools
import math
import re
import sys
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
COLUMNS = "Workload", "Speed-up", "Target"
WIDTH, LEFT, RIGHT, TOP, ROW, BAR = 720, 200, 24, 44, 28, 16
# Middle tones, which stand out from a white page and from a dark one.
INK, FILL, MARK = "#737b85", "#3b82d6", "#d9730d"

Row = tuple[str, float, float]


def first_table(page: str) -> list[Row]:
    lines = itertools.dropwhile(lambda line: not line.startswith("|"), page.splitlines())
    table = [
        [cell.strip(" `*") for cell in line.split("|")[1:-1]]
        for line in itertools.takewhile(lambda line: line.startswith("|"), lines)
    ]
    if len(table) < 3 or not set(COLUMNS) <= set(table[0]):
        raise ValueError(f"its first table needs rows, and the columns {', '.join(COLUMNS)}")

    def factor(cell: str) -> float:
        if not (found := re.match(r"(\d+(\.\d+)?)×", cell)):
            raise ValueError(f'"{cell}" is not a factor like 2.5×')
        return float(found[1])

    rows = (dict(zip(table[0], cells, strict=True)) for cells in table[2:])
    return [(row["Workload"], factor(row["Speed-up"]), factor(row["Target"])) for row in rows]


def _text(x: float, y: float, content: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y + 5}" text-anchor="{anchor}">{html.escape(content)}</text>'


def _box(x: float, middle: float, width: float, height: int, color: str) -> str:
    size = f'width="{width:.1f}" height="{height}"'
    return f'<rect x="{x:.1f}" y="{middle - height / 2:g}" {size} fill="{color}"/>'


def draw(rows: list[Row]) -> str:
    most = math.ceil(max(max(reached, target) for _, reached, target in rows))
    unit, bottom = (WIDTH - LEFT - RIGHT) / most, TOP + ROW * len(rows)
    title = "Speed-up over the fastest peer"
    parts = [_box(LEFT, 16, BAR, BAR, FILL), _text(LEFT + 24, 16, title)]
    parts += [_box(LEFT + 290, 16, 3, ROW - 6, MARK), _text(LEFT + 302, 16, "Target")]
    for tick in range(1, most + 1, math.ceil(most / 12)):
        x = LEFT + tick * unit
        parts.append(_box(x, (TOP + bottom) / 2, 1, bottom - TOP, INK + "40"))
        parts.append(_text(x, bottom + 12, f"{tick}×", "middle"))
    for i, (name, reached, target) in enumerate(rows):
        y = TOP + ROW * i + ROW // 2
        parts += [_text(LEFT - 56, y, name, "end"), _text(LEFT - 8, y, f"{reached:g}×", "end")]
        parts.append(_box(LEFT, y, reached * unit, BAR, FILL))
        parts.append(_box(LEFT + target * unit - 1, y, 3, ROW - 6, MARK))
    size = f'width="{WIDTH}" height="{bottom + 28}" viewBox="0 0 {WIDTH} {bottom + 28}"'
    style = f'font-family="sans-serif" font-size="14" fill="{INK}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {style}>'
    return "\n".join([head, f"<title>{title}</title>", *parts, "</svg>\n"])


def main() -> None:
    argparse.ArgumentParser("./run bench chart", description=__doc__).parse_args()
    page = DOCS / "performance.md"
    try:
        rows = first_table(page.read_text("utf-8"))
    except ValueError as error:
        sys.exit(f"{page}: {error}")
    (DOCS / "speed-up.svg").write_text(draw(rows), "utf-8")


if __name__ == "__main__":
    main()
