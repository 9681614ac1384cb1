"""From a list of URLs to image files and their list."""

import asyncio
import collections
import contextlib
import hashlib
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from resnet import images
from resnet.comm.world import World
from resnet.config.data import DownloadSettings
from resnet.config.secrets import without_url_secrets
from resnet.errors import UserError
from resnet.files import atomic_writer, check_writable
from resnet.guard import Outputs, refuse_url, starts_with
from resnet.images import BadImage
from resnet.prepare.download import journal
from resnet.prepare.download.fetch import PASSING, Failure, Fetched, Fetcher, too_large
from resnet.prepare.download.journal import Outcome, Outcomes
from resnet.prepare.output import disk_errors
from resnet.progress import ProgressBar
from resnet.records.text import read_lines, write_table

_KNOWN_PLACEHOLDERS = re.compile(r"photo_unavailable|/removed\.png$")  # Flickr and Imgur redirect to these.
_START_OF_A_LIST = rb"[0-9a-f]{3}/[0-9a-f]{24}\.|line,url,status,detail,path"
_PLACEHOLDER_REDIRECTS = 3  # Two URLs may be the http and https forms of one address.
_LINES_BETWEEN_BREAKS = 17
_SUFFIXES = {"JPEG": "jpg", "MPO": "jpg", "TIFF": "tif", "JPEG2000": "jp2"}


class Line(NamedTuple):
    number: int
    url: str
    labels: list[str]
    key: str


def download(settings: DownloadSettings, world: World | None = None) -> dict[str, int]:
    """Return how many lines of the list ended with each status. All ranks call it."""
    world = world or World()
    total = world.on_root(lambda: _prepare(settings))
    world.together(lambda: _fetch_share(settings, world, total))
    return world.on_root(lambda: _write_lists(settings))


def status_file(settings: DownloadSettings) -> Path:
    return Path(f"{settings.im_list}.status.csv")


def describe(counts: dict[str, int], settings: DownloadSettings) -> str:
    parts = ", ".join(f"{count} {status}" for status, count in collections.Counter(counts).most_common())
    return f"{sum(counts.values())} URLs: {parts} (see {status_file(settings)})"


def retryable(counts: dict[str, int]) -> int:
    """Return how many lines the next run would try again."""
    return sum(counts.get(status, 0) for status in (*PASSING, "not_tried"))


def _lines(settings: DownloadSettings) -> Iterator[Line]:
    for number, text in read_lines(Path(settings.url_list), settings.encoding):
        if (text := text.strip()).strip(",;") and not text.startswith("#"):
            url, tab, labels = text.partition("\t")
            if not tab or " " in url or url.endswith((",", ";")):
                url, labels = _split(text.replace("\t", " "))
            yield Line(number, url := url.strip('"'), labels.split(), journal.key_of(url))


def _split(text: str) -> tuple[str, str]:
    """A URL may hold spaces and commas, so it ends only where something like a label begins."""
    start = re.search(r"[ ,;](?=\"?-?\d+:\S)| (?=\d+(?: |$))", text)
    return (text[: start.start()].rstrip(" ,;"), text[start.end() :]) if start else (text.rstrip(",;"), "")


def _lists(settings: DownloadSettings) -> Outputs:
    return Outputs(
        "data download",
        [Path(settings.im_list), status_file(settings)],
        [settings.url_list],
        settings.overwrite,
        looks_like_ours=lambda path: starts_with(path, _START_OF_A_LIST),
        cure="choose another --im_list, or add --overwrite",
    )


def _prepare(settings: DownloadSettings) -> int:
    im_list = Path(settings.im_list)
    if im_list.resolve() == Path(settings.url_list).resolve() or im_list.is_dir():
        raise UserError(f"--im_list={im_list} is the URL list or a folder; name a new file")
    refuse_url(settings.save_dir)
    _lists(settings).guard()
    lines = read_lines(Path(settings.url_list), settings.encoding)
    total = sum(1 for _, text in lines if text.strip() and not text.startswith("#"))
    if not total:
        raise UserError(f"{settings.url_list} lists no URL; check --url_list")
    with disk_errors(settings.save_dir):
        Path(settings.save_dir, journal.FOLDER).mkdir(parents=True, exist_ok=True)
        check_writable(im_list.parent)
    return total


def _fetch_share(settings: DownloadSettings, world: World, total: int) -> None:
    def is_own(key: str) -> bool:
        return int(key, 16) % world.size == world.rank

    def to_do() -> Iterator[Line | None]:
        for line in _lines(settings):
            progress.advance()
            if is_own(line.key) and not _is_settled(known.get(line.key), settings):
                known.update([Outcome(line.key, "taken")])  # This skips a URL that is listed a second time.
                yield line
            elif line.number % _LINES_BETWEEN_BREAKS == 0:
                yield None

    save_dir = Path(settings.save_dir)
    with (
        disk_errors(save_dir),
        contextlib.closing(Outcomes(save_dir, is_own)) as known,
        journal.appending(save_dir, world.rank) as note,
        ProgressBar("Downloading", "URLs", total) as progress,
    ):
        asyncio.run(_fetch_all(to_do(), note, settings, world.size))


def _is_settled(outcome: Outcome | None, settings: DownloadSettings) -> bool:
    if outcome is None or outcome.status in PASSING:
        return False
    if outcome.status == "too_large" and outcome.detail != too_large(settings).detail:
        return False  # The limit has changed since.
    if outcome.status == "placeholder" and not settings.placeholder_copies:
        return False
    if outcome.status != "ok":
        return outcome.status == "taken" or not settings.retry_failed
    path = Path(settings.save_dir, outcome.path)
    return path.is_file() and path.stat().st_size == outcome.size


async def _fetch_all(
    lines: Iterator[Line | None], note: Callable[[Outcome], object], settings: DownloadSettings, ranks: int
) -> None:
    async def work() -> None:
        async with fetcher.client() as client:
            for line in lines:
                if line is None:  # Let running transfers go on, or skipping many lines would make them time out.
                    await asyncio.sleep(0)
                    continue
                try:
                    fetched = await fetcher.fetch(client, line.url)
                    note(await asyncio.to_thread(_store, line.key, fetched, settings))
                except Failure as failure:
                    note(Outcome(line.key, failure.status, without_url_secrets(failure.detail)))

    fetcher = Fetcher(settings, ranks)
    await asyncio.gather(*(work() for _ in range(settings.num_threads)))


def _store(key: str, fetched: Fetched, settings: DownloadSettings) -> Outcome:
    """The name comes from a hash and from the picture's format: a URL has no say in it."""
    if settings.placeholder_copies and _KNOWN_PLACEHOLDERS.search(fetched.redirected_to):
        raise Failure("placeholder", f"redirected to {fetched.redirected_to}")
    try:
        kind = images.check(fetched.body)
    except BadImage as error:
        raise Failure("not_an_image", str(error)) from None
    name = f"{key[:3]}/{key}.{_SUFFIXES.get(kind, kind.lower())}"
    path, partial = Path(settings.save_dir, name), Path(settings.save_dir, journal.FOLDER, f"{key}.partial")
    path.parent.mkdir(exist_ok=True)
    # Syncing millions of files would be slow, so a resumed run checks each file's size instead.
    try:
        partial.write_bytes(fetched.body)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    content = hashlib.sha256(fetched.body).hexdigest()[:24]
    # The address may hold a secret, so only its hash is kept.
    address = fetched.redirected_to and journal.key_of(fetched.redirected_to)
    return Outcome(key, "ok", "", name, len(fetched.body), content, address)


def _write_lists(settings: DownloadSettings) -> dict[str, int]:
    def rows() -> Iterator[tuple[object, ...]]:
        for line in _lines(settings):
            outcome = known.get(line.key) or Outcome(line.key, "not_tried", "the list changed during the run")
            if outcome.status == "ok" and outcome.content in placeholders:
                (save_dir / outcome.path).unlink(missing_ok=True)
                outcome = outcome._replace(status="placeholder", detail="served for many URLs", path="")
                note(outcome)
            if outcome.status == "ok":
                images.write("\t".join([outcome.path, *line.labels]).encode() + b"\n")
            counts[outcome.status] += 1
            yield line.number, line.url, outcome.status, outcome.detail, outcome.path

    save_dir, copies = Path(settings.save_dir), settings.placeholder_copies
    counts: collections.Counter[str] = collections.Counter()
    with (
        disk_errors(settings.im_list),
        _lists(settings).replacing(),
        contextlib.closing(Outcomes(save_dir)) as known,
        journal.appending(save_dir, 0) as note,
        atomic_writer(Path(settings.im_list)) as images,
    ):
        placeholders = known.repeated_pictures(max(copies, 2), _PLACEHOLDER_REDIRECTS) if copies else set()
        write_table(status_file(settings), ("line", "url", "status", "detail", "path"), rows())
    return dict(counts)
