"""Finding every fault of a folder of records, not only the first."""

from collections.abc import Callable
from dataclasses import dataclass, field

from resnet.comm.runtime import start_tensorflow
from resnet.comm.world import World
from resnet.config.data import VerifySettings
from resnet.config.pictures import RgbConversion
from resnet.errors import UserError
from resnet.images import BadImage
from resnet.progress import ProgressBar
from resnet.records import BadRecord, Dataset, Record, Source, framing, open_together, sidecars
from resnet.records.dataset import visit
from resnet.records.index import check_count, reading
from resnet.records.manifest import MANIFEST_NAME, Manifest, read_index, read_manifest
from resnet.records.sources import find_all, gaps

_MOST_LISTED = 1000


@dataclass
class Findings:
    records: int = 0
    count: int = 0
    problems: list[str] = field(default_factory=list)  # Only the first problems are kept.

    def add(self, problem: str) -> None:
        self.count += 1
        if len(self.problems) < _MOST_LISTED:
            self.problems.append(problem)


def verify(settings: VerifySettings, world: World | None = None) -> Findings:
    """Check every shard and record. All ranks call it, and all get the findings."""
    world = world or World()
    own = Findings()
    sources = world.on_root(lambda: find_all(settings.data_dir)).values()
    whole = [kept for source in sources if (kept := _whole_shards(source, own, world)).names]
    try:
        datasets = open_together(whole, settings, world) if whole else []
    except UserError as error:
        if not any(world.allgather(own.count)):
            raise
        datasets = []
        if world.is_root:
            own.add(str(error))
    for dataset in datasets:
        _check_records(dataset, own, world)
    shares = world.allgather(own)
    problems = [problem for share in shares for problem in share.problems][:_MOST_LISTED]
    return Findings(sum(map(len, datasets)), sum(share.count for share in shares), problems)


def _whole_shards(source: Source, findings: Findings, world: World) -> Source:
    """Walk every shard, trusting no index. Return those whose records can be read."""
    manifest = world.on_root(lambda: read_manifest(source.folder))
    if world.is_root and (source.is_whole_folder or (manifest is None and len(source.names) > 1)):
        for problem in _folder_faults(source, manifest):
            findings.add(problem)
    listed = {shard.name: shard for shard in manifest.shards} if manifest else {}
    counts = sidecars.listed_counts(source)
    own, broken = range(world.rank, len(source.names), world.size), []
    with ProgressBar(str(source), "shards", len(own)) as progress:
        for shard in own:
            path, built = source.path(shard), listed.get(source.names[shard])
            try:
                with reading(path):
                    lengths, digest = framing.scan(path)
                    check_count(path, built.records if built else counts[shard], len(lengths), path.stat().st_size)
                if built and int(built.digest, 16) != digest:
                    findings.add(f"{path} differs from what {MANIFEST_NAME} says was built")
                if not built and not len(lengths):
                    raise UserError(f"{path} is empty")
            except UserError as error:
                findings.add(str(error))
                broken.append(path.name)
            progress.advance()
    left_out = {name for share in world.allgather(broken) for name in share}
    names = tuple(name for name in source.names if name not in left_out and (name in listed or not listed))
    return source if names == source.names and len(listed) in (0, len(names)) else Source(source.folder, names, False)


def _folder_faults(source: Source, manifest: Manifest | None) -> list[str]:
    if manifest is None:
        return gaps(source.folder, source.names)
    faults = source.name_faults(manifest)
    if read_index(source.folder, manifest) is None:
        faults.append(f"the index of {source} is missing or damaged; copy it again, or delete {MANIFEST_NAME}")
    return faults


def _check_records(dataset: Dataset, findings: Findings, world: World) -> None:
    decode = _trainers_decoder(world)

    def check(record: Record) -> None:
        try:
            decode(record.image, dataset.pending_conversion)
        except BadImage as error:
            raise BadRecord(f"{record.name}: {error}" if record.name else str(error)) from None

    for number, fault in visit(dataset, check, world):
        if fault:
            findings.add(f"{dataset.locate(number)}: {fault}")


def _trainers_decoder(world: World) -> Callable[[bytes, RgbConversion], object]:
    start_tensorflow(world)
    from resnet.inputs.decoding import decode_image

    return decode_image
