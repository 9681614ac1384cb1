"""The bands and the scale of a set's pictures: as our builder noted them in each record, or else from a sample."""

import contextlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from resnet.config.pictures import AS_FILES_SAY, FIRST_THREE, Rendering
from resnet.errors import UserError
from resnet.images.survey import SAMPLE, survey
from resnet.records import example
from resnet.records.dataset import Reader
from resnet.records.index import reading
from resnet.records.schema import RENDERING_KEY, image_file

log = logging.getLogger(__name__)
_NOTES_READ = 32


def settle_rendering(
    sets: Sequence[tuple[Reader, str]], asked: Rendering, is_models: bool, has_begun: bool = False
) -> tuple[Rendering, list[bool]]:
    """One rendering for all `sets`, each with its image key, and for each whether its pictures have had it already.

    If what is `asked` is a trained model's, no scale is added to it. A run that `has_begun` has its own bands and
    scale, so a set is not refused for lack of those flags.
    """
    rendering, origin = asked, "the model has" if is_models else "the flags say"
    is_built, are_rendered = False, []
    for reader, _ in sets:
        with reading(reader.source.folder):
            notes = noted_renderings(reader.examples(reader.sample(_NOTES_READ)))
        for noted in notes:
            # Once pictures are built, bands that were left open are open no longer.
            expected = rendering._replace(bands=rendering.bands or FIRST_THREE) if is_built else rendering
            if flags := expected.contradiction(noted):
                other = "" if is_built else f", or give {flags[1]} here"
                raise UserError(
                    f"{reader.source} was built with {flags[1]}, but {origin} {flags[0]}; "
                    f"build it again with {flags[0]}{other}"
                )
            if not is_built:
                log.info("The pictures of %s were built with %s", reader.source, noted.flags())
            rendering, origin, is_built = rendering.filled_from(noted), "other records have", True
        are_rendered.append(bool(notes))
    for (reader, image_key), is_rendered in zip(sets, are_rendered, strict=True):
        if not is_rendered:
            with reading(reader.source.folder), contextlib.suppress(*[UserError] * has_begun):
                rendering = survey(_files(reader, image_key), rendering, str(reader.source), may_choose=not is_models)
    return rendering, are_rendered


def noted_renderings(examples: Iterable[example.Features]) -> list[Rendering]:
    found = []
    for note in dict.fromkeys(example.first(features, [RENDERING_KEY], example.BYTES) for features in examples):
        with contextlib.suppress(ValueError, TypeError):  # The note is missing, or is another program's feature.
            found.append(Rendering.from_json(json.loads(note or b"")))
    return [rendering for rendering in found if rendering != AS_FILES_SAY]


def _files(reader: Reader, image_key: str) -> Iterator[bytes]:
    numbers = np.random.default_rng(0).permutation(reader.sample(SAMPLE)).tolist()
    return (image_file(features, image_key) for features in reader.examples(numbers))
