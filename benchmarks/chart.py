"""One SVG: a bar for each ratio to a peer, with a mark at its target."""

from html import escape

PEERS = ("bare bwrap", "runc run", "runsc run", "runsc exec", "srt", "squid", "mitmdump", "outside")
_LEFT, _SCALE, _LINE, _TOP = 400, 200, 24, 34


def chart(rows):
    """From the rows as JSON."""
    rows = [row for row in rows if row["peer"]["name"] in PEERS and row["target"]]
    width = _LEFT + _SCALE * max(max(row["ratio"], row["target"]) for row in rows) + 60
    height, even = _TOP + _LINE * len(rows) + 10, _LEFT + _SCALE
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width:.0f}" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20">Cost beside a peer: shorter is better, and ▲ is the target</text>',
        f'<text x="{even}" y="20" text-anchor="middle">the peer</text>',
        f'<path d="M{even} 26V{height}" stroke="#999"/>',
    ]
    for index, row in enumerate(rows):
        top, ratio = _TOP + _LINE * index, row["ratio"]
        label = escape(f"{row['work']} / {row['peer']['name']}".replace("`", ""))
        fill = "#d9822b" if ratio > row["target"] else "#3b7dbf"
        parts += [
            f'<text x="{_LEFT - 8}" y="{top + 12}" text-anchor="end">{label}</text>',
            f'<rect x="{_LEFT}" y="{top}" width="{_SCALE * ratio:.0f}" height="14" fill="{fill}"/>',
            f'<path d="M{_LEFT + _SCALE * row["target"]:.0f} {top + 13}l4 7h-8z"/>',
            f'<text x="{width - 10:.0f}" y="{top + 12}" text-anchor="end">{ratio:.2f}</text>',
        ]
    return "\n".join([*parts, "</svg>\n"])
