"""Draws the ratios to `cp` plus `sync` as an SVG."""

from xml.sax.saxutils import escape

_ROW, _LABELS, _LONGEST_BAR, _TOP = 20, 210, 420, 44
_INK, _BAR = "#24292f", "#2a78b8"


def draw(results, title):
    height = _TOP + _ROW * len(results) + 26
    ratios = [result.ours.seconds / result.copy_seconds for result in results]
    scale, width = _LONGEST_BAR / max(1, *ratios), _LABELS + _LONGEST_BAR + 50
    parts = [
        f'<rect width="{width}" height="{height}" fill="#fff"/>',
        f'<text x="12" y="24" font-size="14" font-weight="bold">{escape(title)}</text>',
    ]
    for row, (result, ratio) in enumerate(zip(results, ratios, strict=True)):
        y, length = _TOP + row * _ROW, round(scale * ratio)
        parts += [
            f'<text x="{_LABELS - 8}" y="{y + 12}" text-anchor="end">{escape(result.name)}</text>',
            f'<rect x="{_LABELS}" y="{y + 1}" width="{length}" height="14" fill="{_BAR}"/>',
            f'<text x="{_LABELS + length + 6}" y="{y + 12}">{ratio:.2f}</text>',
        ]
    x = _LABELS + round(scale)
    parts += [
        f'<path d="M{x} {_TOP - 4}V{height - 24}" stroke="{_INK}" stroke-dasharray="3 3"/>',
        f'<text x="{x}" y="{height - 9}" text-anchor="middle">cp + sync</text>',
    ]
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'font-family="sans-serif" font-size="12" fill="{_INK}">\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )
