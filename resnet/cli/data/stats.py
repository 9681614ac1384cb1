"""`resnet data stats`."""

import json
import logging
from collections.abc import Sequence

from resnet.cli.data.folder import parse_with_folder
from resnet.cli.ranks import joined
from resnet.config.inspection import StatsSettings

log = logging.getLogger(__name__)
USAGE = """usage: resnet data stats DIR [flags]

Count images and labels, and list rare classes, empty classes and repeated pictures.
The augmentation flags shape the contact sheet."""


def main(argv: Sequence[str]) -> int:
    settings = parse_with_folder(StatsSettings, argv, USAGE)
    from resnet.prepare import contact_sheet, stats

    with joined(settings.stall_timeout) as world:
        if sheet := settings.contact_sheet:
            world.on_root(lambda: contact_sheet.guarded(settings, sheet))
        datasets = stats.open_all(settings, world)
        report = stats.collect(datasets, settings.rare, world, settings.near_duplicates, settings.mask_thres)
        if world.is_root:
            print(json.dumps(report) if settings.json else stats.as_text(report, settings.rare), flush=True)
        if sheet:
            world.on_root(
                lambda: contact_sheet.draw(datasets.get("train") or next(iter(datasets.values())), settings, sheet)
            )
            log.info("Drew %s", sheet)
    return 0
