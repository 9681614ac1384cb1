"""Heat maps as pictures."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps, font_manager
from PIL import Image, ImageDraw, ImageFont

_PANEL, _CAPTION, _GAP, _COLUMNS, _LETTER = 320, 38, 6, 4, 8


def overlaid(pixels: np.ndarray, heat: np.ndarray | None, side: int) -> Image.Image:
    """The picture with a longer side of `side`. Its cold parts are dimmed, and its hot ones glow."""
    scale = side / max(pixels.shape[:2])
    size = max(1, round(scale * pixels.shape[1])), max(1, round(scale * pixels.shape[0]))
    picture = Image.fromarray(pixels).resize(size)
    if heat is None:
        return picture
    small = np.asarray(Image.fromarray(heat).resize(size)).clip(0, 1)
    grey = np.asarray(picture.convert("L"), np.float32)[..., None]
    return Image.fromarray((0.45 * grey + 0.55 * 255 * colormaps["inferno"](small)[..., :3]).astype(np.uint8))


def sheet(pixels: np.ndarray, heats: Sequence[tuple[str, np.ndarray]]) -> Image.Image:
    """The picture, and then each heat map above its caption."""
    panels = [("", overlaid(pixels, None, _PANEL)), *((text, overlaid(pixels, heat, _PANEL)) for text, heat in heats)]
    width, height = max(panels[0][1].width, _PANEL // 2) + _GAP, panels[0][1].height + _CAPTION + _GAP
    columns, rows = min(len(panels), _COLUMNS), -(-len(panels) // _COLUMNS)
    page = Image.new("RGB", (columns * width + _GAP, rows * height + _GAP), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.truetype(font_manager.findfont("DejaVu Sans"), 13)
    for place, (text, panel) in enumerate(panels):
        left, top = _GAP + place % columns * width, _GAP + place // columns * height
        page.paste(panel, (left, top))
        caption = textwrap.fill(text, width // _LETTER, max_lines=2, placeholder=" ...")
        pen.multiline_text((left, top + panel.height + 2), caption, "black", font, spacing=2)
    return page
