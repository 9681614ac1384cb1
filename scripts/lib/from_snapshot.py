"""`from_snapshot.py MODULE ARGUMENT...` runs a module of the copy of the code that this file belongs to.

Unlike PYTHONPATH, this survives launchers and containers, and wins over a package in the current folder.
"""

import runpy
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from resnet.cli.main import leave_ascii

leave_ascii()
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
