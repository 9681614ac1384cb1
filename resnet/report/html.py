"""Pieces of a page that has no scripts and loads nothing. Every text is escaped."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from importlib import resources

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def document(title: str, parts: Iterable[str]) -> str:
    style, body = resources.files(__package__).joinpath("style.css").read_text(), "\n".join(parts)
    return f"""<!DOCTYPE html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{escape(title)}</title>
<style>{style}</style>
</head>
<body><main>
{body}
</main></body>
</html>
"""


def figures(charts: Mapping[str, bytes]) -> str:
    drawn = [
        f"<figure><figcaption>{escape(title)}</figcaption>{image(svg, 'svg+xml', f'Chart: {title}')}</figure>"
        for title, svg in charts.items()
    ]
    return f'<div class="charts">{"".join(drawn)}</div>'


def table(header: Sequence[str], rows: Iterable[Sequence[object]], kind: str = "") -> str:
    """The first cell of a row is its title."""
    head = "".join(f"<th>{escape(title)}</th>" for title in header)
    lines = (
        f"<tr><th>{escape(str(title))}</th>{''.join(f'<td>{escape(str(cell))}</td>' for cell in cells)}</tr>"
        for title, *cells in rows
    )
    return card(head if any(header) else "", "".join(lines), kind)


def card(head: str, lines: str, kind: str = "") -> str:
    return f'<div class="card"><table class="{kind}"><thead><tr>{head}</tr></thead><tbody>{lines}</tbody></table></div>'


def image(content: bytes, kind: str, alternative: str) -> str:
    return f'<img alt="{escape(alternative)}" src="data:image/{kind};base64,{base64.b64encode(content).decode()}">'


def some(texts: Sequence[str], most: int, separator: str = ", ") -> str:
    """Join the first texts, and count the rest. The result is not escaped."""
    return separator.join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")
