"""Put a SavedModel's folder in place whole, over nothing but an earlier export."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from resnet.errors import UserError
from resnet.files import PARTIAL_SUFFIX
from resnet.inference.outputs import writing

DESCRIPTION = Path("assets.extra", "resnet.json")
_OWN_FILES = {
    *("saved_model.pb", "fingerprint.pb", "assets", "assets.extra", str(DESCRIPTION), "variables"),
    *("variables/variables.index", "variables/variables.data-00000-of-00001"),
}


@contextlib.contextmanager
def replacing_export(output: Path) -> Iterator[Path]:
    with writing(output):
        target = output.resolve()
        work = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}")
        (work / "new").mkdir(parents=True)
        try:
            yield work / "new"
            check_replaceable(target)
            if target.exists():
                target.rename(work / "old")
            (work / "new").rename(target)
        finally:
            shutil.rmtree(work)


def check_replaceable(target: Path) -> None:
    """Even --overwrite removes no folder of other things."""
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    is_ours = (target / DESCRIPTION).is_file()
    if not is_ours or any(str(path.relative_to(target)) not in _OWN_FILES for path in target.rglob("*")):
        raise UserError(f"{target} exists and holds more than an earlier export; give a new folder as --output")
