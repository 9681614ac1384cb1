"""review.html: one file with its pictures, style and script, which loads nothing and sends nothing."""

import base64
import csv
import hashlib
import io
import json
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple

from PIL import Image

from resnet.images import BadImage
from resnet.records import BadRecord
from resnet.records.text import write_rows
from resnet.report.findings import as_jpeg

log = logging.getLogger(__name__)
SIDE = 448
_MOST_BYTES = 24_000_000


class Question(NamedTuple):
    image: str
    load: Callable[[], Image.Image]
    facts: Mapping[str, Any]  # page.js reads these.


def render(about: Mapping[str, Any], kinds: Mapping[str, Sequence[Question]]) -> bytes:
    """Each kind of question has an equal share of the page's size, and ends where that is used up."""
    pictures: dict[tuple[str, str], int] = {}
    sources: list[str] = []
    items: list[dict[str, Any]] = []
    for kind, questions in kinds.items():
        room = _MOST_BYTES / max(sum(map(bool, kinds.values())), 1)
        for done, (image, load, facts) in enumerate(questions):
            if room <= 0:
                log.info("The page has room for the first %d of the %d %s rows", done, len(questions), kind)
                break
            if (key := (facts.get("split", ""), image)) not in pictures:
                pictures[key] = len(sources)
                sources.append(_source(load))
                room -= len(sources[-1])
            items.append({"kind": kind, "image": image, "cell": cells([image])[0], "picture": pictures[key], **facts})
            room -= len(json.dumps(items[-1]))
    # Without "<" no name can end the element that holds the data.
    data = json.dumps({**about, "items": items, "pictures": sources}).replace("<", "\\u003c")
    page, script, style = (
        resources.files(__package__).joinpath(f"page.{end}").read_text() for end in ("html", "js", "css")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return page.format(style=style, script=script, digest=digest, data=data).encode()


def cells(texts: Iterable[str]) -> list[str]:
    """The texts as every table of ours has them, so that a spreadsheet takes none in a saved file for a formula."""
    write_rows(file := io.StringIO(newline=""), ([text] for text in texts))
    file.seek(0)
    return [cell for [cell] in csv.reader(file)]


def _source(load: Callable[[], Image.Image]) -> str:
    try:
        picture = load()
    except (BadImage, BadRecord):  # TensorFlow decodes a few damaged JPEGs that Pillow refuses.
        return ""
    picture.thumbnail((SIDE, SIDE))
    return "data:image/jpeg;base64," + base64.b64encode(as_jpeg(picture)).decode()
