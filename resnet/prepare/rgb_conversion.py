"""Choosing the bands and the scale for all pictures of a build."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from resnet.config.build import BuildSettings
from resnet.config.pictures import AS_FILES_SAY, RgbConversion
from resnet.images import BadImage
from resnet.images.channels import ends_of
from resnet.images.paths import find_image, read_file
from resnet.images.survey import SAMPLE, survey
from resnet.prepare.labels import sibling_folder
from resnet.prepare.plan import BuildPlan, read_entries
from resnet.records import example, framing
from resnet.records.manifest import read_manifest
from resnet.records.rgb_conversion import noted_conversions

log = logging.getLogger(__name__)


def choose_conversion(plan: BuildPlan, settings: BuildSettings) -> RgbConversion:
    conversion = settings.conversion.filled_from(_of_sibling(Path(settings.output)))
    if conversion != settings.conversion:
        log.info("Using %s, like the split beside %s", conversion.flags(), settings.output)
    conversion = conversion._replace(channels=str(settings.channels) if ends_of(settings.channels) else "")
    # The build itself counts ambiguous pictures.
    return survey(_files(plan), conversion, plan.shards[0].images, tells_ambiguities=False)


def _of_sibling(output: Path) -> RgbConversion:
    folder = sibling_folder(output)
    manifest = read_manifest(folder) if folder else None
    shard = next((shard for shard in manifest.shards if shard.records), None) if manifest else None
    if folder is None or shard is None:
        return AS_FILES_SAY
    with contextlib.suppress(OSError, framing.BadRecord), (folder / shard.name).open("rb") as file:
        if framing.is_header(header := file.read(framing.HEADER.size)):
            framed = header + file.read(framing.HEADER.unpack(header)[0] + framing.FOOTER.size)
            return next(iter(noted_conversions([example.parse(framing.unframe(framed, 0))])), AS_FILES_SAY)
    return AS_FILES_SAY  # Training will report the damaged shard.


def _files(plan: BuildPlan) -> Iterator[bytes]:
    ends = np.cumsum([shard.stop - shard.start for shard in plan.shards])
    for number in np.random.default_rng(0).choice(ends[-1], min(SAMPLE, ends[-1]), replace=False).tolist():
        index = int(np.searchsorted(ends, number, side="right"))
        shard = plan.shards[index]
        position = shard.stop - (int(ends[index]) - number)
        [entry] = read_entries(plan.scratch, position, position + 1)
        if path := find_image(shard.images, entry.image):
            with contextlib.suppress(BadImage):  # The picture will be listed among the rejects.
                yield read_file(path)
