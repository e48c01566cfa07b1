"""The drain rates as an SVG bar chart: a panel for each scenario, each to its own scale."""

from collections.abc import Iterator
from html import escape

from benches.results import Results
from benches.scenarios import SCENARIOS

PANELS = ("locked", "hot", "hot-relay", "transfers", "noop")
WIDTH, MARGIN, ROW = 720, 16, 24
BARS_LEFT, BARS_WIDTH = 210, 430
OURS, PEER, BARE, INK = "#0b6bcb", "#8c959f", "#d0d7de", "#1f2328"


def draw(results: Results) -> str:
    shapes: list[str] = []
    top = MARGIN
    for name in PANELS:
        shapes += panel(results, name, top)
        top += ROW * (len(results.runs[name]) + 2)
    shapes.append(text(MARGIN, top, "Bars are medians. Lines run from the lowest to the highest."))
    height = top + ROW + MARGIN
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            f'viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13" fill="{INK}">',
            f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def panel(results: Results, name: str, top: int) -> Iterator[str]:
    rates = {contender: results.values(name, contender, "rate") for contender in results.runs[name]}
    medians = {contender: results.median(name, contender, "rate") for contender in rates}
    scale = BARS_WIDTH / max(map(max, rates.values()))
    yield text(MARGIN, top, f"{SCENARIOS[name].title}: jobs a second", ' font-weight="bold"')
    for row, contender in enumerate(sorted(medians, key=lambda each: -medians[each]), start=1):
        y, median = top + ROW * row, medians[contender]
        low, high = (BARS_LEFT + scale * end(rates[contender]) for end in (min, max))
        fill = OURS if contender.startswith("leasehold") else BARE if contender == "bare" else PEER
        yield text(BARS_LEFT - 8, y, contender, ' text-anchor="end"')
        yield (
            f'<rect x="{BARS_LEFT}" y="{y + 3}" width="{scale * median:.1f}" height="{ROW - 6}" '
            f'fill="{fill}"/>'
        )
        yield f'<path d="M{low:.1f} {y + ROW // 2}H{high:.1f}" stroke="{INK}"/>'
        yield text(high + 6, y, f"{median:,.0f}")


def text(x: float, top: int, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{top + 17}"{attributes}>{escape(words)}</text>'
