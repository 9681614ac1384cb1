"""Pictures that are not records, such as loose files, in the form that the loader takes."""

from collections.abc import Callable

import numpy as np

from resnet.config.pictures import RgbConversion
from resnet.records import Dataset, Record


class Pictures(Dataset):
    """Numbered pictures without labels. Any thread may call `read`, which gives a file's bytes or raises BadRecord."""

    def __init__(
        self,
        count: int,
        read: Callable[[int], bytes],
        conversion: RgbConversion,
        locate: Callable[[int], str] = "picture {}".format,
    ) -> None:
        self._count, self._read, self._locate = count, read, locate
        self.class_num, self.conversion, self.is_converted = 0, conversion, False

    def __len__(self) -> int:
        return self._count

    def read(self, number: int) -> Record:
        return Record(self._read(int(number)), np.empty(0, np.int64), np.empty(0, np.float32), "")

    def locate(self, number: int) -> str:
        return self._locate(int(number))

    def close(self) -> None:
        """It holds no file open."""
