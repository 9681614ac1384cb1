"""The same as `resnet train`, for `python train.py` and `horovodrun -np N python train.py`."""

from resnet.cli.main import program

if __name__ == "__main__":
    program("train")
