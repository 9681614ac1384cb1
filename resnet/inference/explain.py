"""`resnet explain`: a heat map for each predicted class of each picture."""

import itertools
import logging
import os
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import colormaps, font_manager
from PIL import Image, ImageDraw, ImageFont

from resnet.comm.runtime import start_tensorflow
from resnet.config.inference import ExplainConfig
from resnet.config.shared import check_readable
from resnet.errors import UserError
from resnet.guard import Outputs
from resnet.images import BadImage
from resnet.inference.listing import check_listing, list_images, located
from resnet.inference.outputs import check_output_folder, one_line, open_output
from resnet.inference.selection import ExplainedSelector
from resnet.inference.weights import classifier, read_model

log = logging.getLogger(__name__)
_SUFFIX = ".heat.png"
_LONGEST_STEM = 50  # This counts letters, and each may take four bytes.
_PANEL, _CAPTION, _GAP, _COLUMNS, _LETTER = 320, 38, 6, 4, 8


def explain(config: ExplainConfig, arguments: Sequence[str]) -> None:
    check_listing(config, arguments)
    check_output_folder(Path(config.output))
    model = classifier(read_model(config))
    found = map(located, list_images(config, arguments, model.spec.conversion.channels))
    entries = (entry for entry in found if not entry.name.endswith(_SUFFIX))  # The output may lie inside the input.
    selector = ExplainedSelector(model, config.top_k, config.threshold, config.thresholds, config.classes)
    threads = start_tensorflow().threads
    from resnet.inference.engine import Engine

    engine, names, unreadable = Engine(model, threads), set[str](), 0
    for entry in entries:
        try:
            pixels, explained = engine.explain(entry.path, selector.of_image)
        except BadImage as error:
            log.warning("%s", one_line(f"{entry.place}cannot read {entry.name}: {error}"))
            unreadable += 1
            continue
        captions = [f"{label.name}: {label.score:.3f}" for label, _ in explained]
        drawing = _free_name(entry.path, config, names)
        [path] = drawing.paths
        page = sheet(pixels, [(text, heat) for text, (_, heat) in zip(captions, explained, strict=True)])
        with drawing.replacing(), open_output(path) as file:
            page.save(file, "PNG")
        print("\t".join(map(one_line, [entry.name, str(path), *captions])), flush=True)
    if not names:
        raise UserError("no image could be read; check the paths")
    check_readable(unreadable, len(names), config.max_rejects)


def _free_name(picture: Path, config: ExplainConfig, used: set[str]) -> Outputs:
    """Pictures of different folders may share a name, so a number is added until no other's drawing is in the way."""
    folder, stem = Path(config.output), picture.stem[:_LONGEST_STEM]
    subject = os.path.relpath(picture.resolve(), folder.resolve())  # A relative path survives moving both together.
    names = (f"{stem}{f'-{number}' if number > 1 else ''}{_SUFFIX}" for number in itertools.count(1))
    unused = (folder / name for name in names if name.casefold() not in used)
    drawings = (Outputs("explain", [path], [picture], config.overwrite, subject) for path in unused)
    drawing = next(each for each in drawings if not each.refusal())
    used.add(drawing.paths[0].name.casefold())
    return drawing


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
