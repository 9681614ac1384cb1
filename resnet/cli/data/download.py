"""`resnet data download`."""

from collections.abc import Sequence

from resnet.cli import flags
from resnet.cli.ranks import joined
from resnet.comm.world import SharedError, say
from resnet.config.download import DownloadSettings
from resnet.config.rejects import over_limit
from resnet.errors import EXIT_RESUMABLE

USAGE = """usage: resnet data download --url_list=FILE --im_list=FILE --save_dir=DIR [flags]

Fetch the images of an ML-Images URL list, and write the list of those that arrived.
The same command resumes. Under mpirun or srun the ranks share the URLs.
Exit status: 0 enough arrived, 75 another try may bring enough, 2 too many are dead, or a mistake."""


def main(argv: Sequence[str]) -> int:
    settings = flags.parse(DownloadSettings, argv, USAGE)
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
