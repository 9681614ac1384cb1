"""Start ranks on this machine, with whichever launcher is installed."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path


def launcher_command(ranks: int) -> list[str]:
    """What to put before a command to run it as `ranks` ranks. Empty if there is no launcher."""
    path = environment()["PATH"]
    mpiexec = shutil.which("mpiexec", path=path)
    horovodrun = shutil.which("horovodrun", path=path) if importlib.util.find_spec("horovod") else None
    launcher = mpiexec and (horovodrun or mpiexec)
    return [launcher, "-np", str(ranks)] if launcher and ranks > 1 else []


def environment() -> dict[str, str]:
    """This environment's programs come first, activated or not. Open MPI may share cores and run as root."""
    permissions = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    }
    return {
        **permissions,
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', '')}",
    }
