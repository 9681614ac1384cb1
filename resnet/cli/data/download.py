"""`resnet data download`."""

from collections.abc import Sequence

from resnet.cli import flags
from resnet.comm.world import SharedError, join
from resnet.config.download import DownloadSettings

USAGE = """usage: resnet data download --url_list=FILE --im_list=FILE --save_dir=DIR [flags]

Fetch the images of an ML-Images URL list, and write the list of those that arrived.
The same command resumes. Under mpirun or srun the ranks share the URLs."""


def main(argv: Sequence[str]) -> int:
    settings = flags.parse(DownloadSettings, argv, USAGE)
    from resnet.prepare.download import describe, download

    world = join()
    counts = download(settings, world)
    if not counts.get("ok"):
        raise SharedError(f"no image arrived; {describe(counts, settings)}; check the list, and this node's network")
    if world.is_root:
        print(describe(counts, settings))
    return 0
