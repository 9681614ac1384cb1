"""`resnet explain`: a heat map for each predicted class of each picture."""

import logging
from collections.abc import Sequence
from pathlib import Path

from resnet.comm.runtime import start_tensorflow
from resnet.config.inference import ExplainConfig
from resnet.config.rejects import check_readable
from resnet.errors import UserError
from resnet.images import BadImage
from resnet.inference import overlay
from resnet.inference.listing import find_images
from resnet.inference.outputs import check_output_folder, one_line, open_output
from resnet.inference.selection import ExplainedSelector
from resnet.inference.weights import classifier, read_model

log = logging.getLogger(__name__)
_SUFFIX = ".heat.png"
_LONGEST_STEM = 50  # letters, of up to four bytes


def explain(config: ExplainConfig, arguments: Sequence[str]) -> None:
    folder, entries = Path(config.output), find_images(config, arguments)
    check_output_folder(folder)
    model = classifier(read_model(config))
    selector = ExplainedSelector(model, config.top_k, config.threshold, config.thresholds, config.classes)
    threads = start_tensorflow().threads
    from resnet.inference.engine import Engine

    engine, stems, unreadable = Engine(model, threads), set[str](), 0
    for entry in (entry for entry in entries if not entry.name.endswith(_SUFFIX)):  # the output may be in the input
        try:
            pixels, explained = engine.explain(entry.path, selector.of_image)
        except BadImage as error:
            log.warning("%s", one_line(f"{entry.place}cannot read {entry.name}: {error}"))
            unreadable += 1
            continue
        captions = [f"{label.name}: {label.score:.3f}" for label, _ in explained]
        path = folder / f"{_unused(entry.path.stem[:_LONGEST_STEM], stems)}{_SUFFIX}"
        page = overlay.sheet(pixels, [(text, heat) for text, (_, heat) in zip(captions, explained, strict=True)])
        with open_output(path) as file:
            page.save(file, "PNG")
        print("\t".join(map(one_line, [entry.name, str(path), *captions])), flush=True)
    if not stems:
        raise UserError("no image could be read; check the paths")
    check_readable(unreadable, len(stems), config.max_rejects)


def _unused(stem: str, used: set[str]) -> str:
    name, number = stem, 1
    while name.casefold() in used:
        name = f"{stem}-{(number := number + 1)}"
    used.add(name.casefold())
    return name
