"""The bands and the scale of a set's pictures: as our builder noted them in each record, or else from a sample."""

import contextlib
import json
import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from resnet.config.pictures import AS_FILES_SAY, FIRST_THREE, RgbConversion
from resnet.errors import UserError
from resnet.images.survey import SAMPLE, survey
from resnet.records import example
from resnet.records.dataset import Dataset
from resnet.records.index import reading
from resnet.records.schema import CONVERSION_KEY, image_file

log = logging.getLogger(__name__)
_NOTES_READ = 32


def settle_conversion(
    datasets: Sequence[Dataset], asked: RgbConversion, is_models: bool, has_begun: bool = False
) -> tuple[RgbConversion, list[bool]]:
    """Return one conversion for all data sets, and for each whether its pictures have had it already.

    If what is `asked` is a trained model's, no scale is added to it. A run that `has_begun` has its own bands and
    scale, so a set is not refused for lack of those flags.
    """
    conversion, origin = asked, "the model has" if is_models else "the flags say"
    is_built, are_converted = False, []
    for reader in (dataset.reader for dataset in datasets):
        with reading(reader.source.folder):
            notes = noted_conversions(reader.examples(reader.sample(_NOTES_READ)))
        for noted in notes:
            # Once pictures are built, bands that were left open are open no longer.
            expected = conversion._replace(bands=conversion.bands or FIRST_THREE) if is_built else conversion
            if flags := expected.contradiction(noted):
                other = "" if is_built else f", or give {flags[1]} here"
                raise UserError(
                    f"{reader.source} was built with {flags[1]}, but {origin} {flags[0]}; "
                    f"build it again with {flags[0]}{other}"
                )
            if not is_built:
                log.info("The pictures of %s were built with %s", reader.source, noted.flags())
            conversion, origin, is_built = conversion.filled_from(noted), "other records have", True
        are_converted.append(bool(notes))
    for dataset, is_converted in zip(datasets, are_converted, strict=True):
        if not is_converted:
            with reading(dataset.source.folder), contextlib.suppress(*[UserError] * has_begun):
                conversion = survey(_files(dataset), conversion, str(dataset.source), may_choose=not is_models)
    return conversion, are_converted


def noted_conversions(examples: Iterable[example.Features]) -> list[RgbConversion]:
    found = []
    for note in dict.fromkeys(example.first(features, [CONVERSION_KEY], example.BYTES) for features in examples):
        with contextlib.suppress(ValueError, TypeError):  # The note is missing, or is another program's feature.
            found.append(RgbConversion.from_json(json.loads(note or b"")))
    return [conversion for conversion in found if conversion != AS_FILES_SAY]


def _files(dataset: Dataset) -> Iterator[bytes]:
    numbers = np.random.default_rng(0).permutation(dataset.reader.sample(SAMPLE)).tolist()
    return (image_file(features, dataset.schema.image_key) for features in dataset.reader.examples(numbers))
