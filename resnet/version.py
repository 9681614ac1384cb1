"""Tell which version and commit this code is. The build runs this file alone, so it imports nothing of ours."""

import contextlib
import os
import subprocess
from pathlib import Path

VERSION = "0.1.0"
# A package that has left its clone, as a wheel or a job's copy has, holds its commit in a file of this name.
STAMP = "COMMIT"
_PACKAGE = Path(__file__).parent
_GIT_SECONDS = 10


def commit(package: Path = _PACKAGE) -> str | None:
    """Return the commit's hash, with "-dirty" if the package differs from it, or None if nothing tells."""
    try:
        if (package / STAMP).exists():
            return (package / STAMP).read_text().strip() or None
        # Without this check git would look further up, and might find a repository of the user's own.
        if not (package.parent / ".git").exists():
            return None
        return _git(package, "rev-parse", "HEAD") + ("-dirty" if _git(package, "status", "--porcelain", ".") else "")
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def stamp_job_copy(package: Path = _PACKAGE) -> None:
    """Call it as soon as a job has copied the code: by the next requeue the clone may be at another commit."""
    with contextlib.suppress(OSError, ValueError):
        if package.parent.name == "code" and not (package / STAMP).exists():
            clone = Path(os.fsdecode((package.parent.parent / "origin").read_bytes()).removesuffix("\n"))
            (package / STAMP).write_text(f"{commit(clone / package.name) or ''}\n")


def _git(folder: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
    return subprocess.run(
        command, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True, timeout=_GIT_SECONDS
    ).stdout.strip()
