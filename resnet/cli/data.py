"""`resnet data` and its commands. Each imports its work only after its flags are read, so that help is quick."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from resnet.cli import flags
from resnet.comm.joining import joined
from resnet.comm.world import SharedError, say
from resnet.config.build import BuildSettings
from resnet.config.data import ConvertSettings, DownloadSettings, FolderSettings, StatsSettings, VerifySettings
from resnet.config.execution import RankSettings
from resnet.config.shared import over_limit
from resnet.errors import EXIT_RESUMABLE

log = logging.getLogger(__name__)
S = TypeVar("S", bound=FolderSettings)


def _parse_with_folder(settings: type[S], argv: Sequence[str], usage: str) -> S:
    """These commands take their folder as an argument too."""
    given, arguments = flags.read_flags(settings, argv, usage)
    if arguments and "data_dir" not in given:
        given["data_dir"] = arguments.pop(0)
    flags.refuse_arguments(arguments)
    return flags.build(settings, given)


_DOWNLOAD_USAGE = """usage: resnet data download --url_list=FILE --im_list=FILE --save_dir=DIR [flags]

Fetch the images of an ML-Images URL list, and write the list of those that arrived.
The same command resumes. Under mpirun or srun the ranks share the URLs.
Exit status: 0 enough arrived, 75 another try may bring enough, 2 too many are dead, or a mistake."""


def download_command(argv: Sequence[str]) -> int:
    settings = flags.parse(DownloadSettings, argv, _DOWNLOAD_USAGE)
    from resnet.prepare.download import describe, download, retryable

    with joined(settings.stall_timeout) as world:
        counts = download(settings, world)
    arrived, left = counts.get("ok", 0), retryable(counts)
    is_unfinished = left > settings.max_retryable * (arrived + left)
    if not arrived and not is_unfinished:
        raise SharedError(f"no image arrived; {describe(counts, settings)}; check the list, and this node's network")
    if world.is_root:
        print(describe(counts, settings))
        if left:
            say(f"{left} of {arrived + left} live URLs failed for now; the same command tries them again")
    total = sum(counts.values())
    dead = total - arrived - left
    if not is_unfinished and (excess := over_limit(dead, total, settings.max_rejects)):
        raise SharedError(f"{dead} of {total} URLs are dead, so {settings.im_list} lists only the rest; {excess}")
    return EXIT_RESUMABLE if is_unfinished or over_limit(dead + left, total, settings.max_rejects) else 0


_BUILD_USAGE = """usage: resnet data build --list=LABELS [--images=DIR] --output=DIR [flags]
       resnet data build --images=FOLDER_PER_CLASS --output=DIR [flags]

Write shuffled shards of TFRecords. The same command resumes an interrupted build.
Under mpirun or srun the ranks share the shards."""


@dataclass(frozen=True, kw_only=True)
class BuildFlags(RankSettings, BuildSettings):
    pass


def build_command(argv: Sequence[str]) -> int:
    settings = flags.parse(BuildFlags, argv, _BUILD_USAGE)
    from resnet.prepare import build

    with joined(settings.stall_timeout) as world:
        summary = build(settings, world)
    if world.is_root:
        print(summary)
    return 0


_CONVERT_USAGE = """usage: resnet data convert DIR --output=DIR

Copy TFRecords that are compressed with GZIP or ZLIB into plain ones, which training can read in any order."""


def convert_command(argv: Sequence[str]) -> int:
    settings = _parse_with_folder(ConvertSettings, argv, _CONVERT_USAGE)
    from resnet.prepare.convert import convert

    with joined(settings.stall_timeout) as world:
        records = convert(settings, world)
    if world.is_root:
        print(f"{records} records written to {settings.output}")
    return 0


_VERIFY_USAGE = """usage: resnet data verify DIR [flags]

Check every checksum and label, and decode every image as training does. Exit status 2 if anything is wrong."""


def verify_command(argv: Sequence[str]) -> int:
    settings = _parse_with_folder(VerifySettings, argv, _VERIFY_USAGE)
    from resnet.prepare.verify import verify
    from resnet.records.text import printable

    with joined(settings.stall_timeout) as world:
        findings = verify(settings, world)
    if world.is_root:
        print("\n".join(map(printable, findings.problems)) or f"{findings.records} records checked: all are good")
    if findings.count:
        listed = (
            "listed above" if findings.count == len(findings.problems) else f"the first {len(findings.problems)} listed"
        )
        raise SharedError(
            f"problems in {settings.data_dir}: {findings.count} ({listed}); {findings.records} records were read"
        )
    return 0


_STATS_USAGE = """usage: resnet data stats DIR [flags]

Count images and labels, and list rare classes, empty classes and repeated pictures.
The augmentation flags shape the contact sheet."""


def stats_command(argv: Sequence[str]) -> int:
    settings = _parse_with_folder(StatsSettings, argv, _STATS_USAGE)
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
