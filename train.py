"""The same as `resnet train`, for `python train.py` and `horovodrun -np N python train.py`."""

import sys

from resnet.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
