"""Settings of `resnet data verify`, `stats` and `convert`."""

from dataclasses import dataclass

from resnet.config.declare import REQUIRED, setting
from resnet.config.encoding import encoding_setting
from resnet.config.execution import RankSettings
from resnet.config.inputs import AugmentSettings
from resnet.config.labels import mask_thres_setting
from resnet.config.overwrite import overwrite_setting
from resnet.config.plugins import plugins_setting
from resnet.config.records import RecordSettings


@dataclass(frozen=True, kw_only=True)
class FolderSettings(RankSettings):
    """Input"""

    data_dir: str = setting(REQUIRED, "Folder of records. It may also be given without the flag.")


@dataclass(frozen=True, kw_only=True)
class VerifySettings(RecordSettings, FolderSettings):
    pass


@dataclass(frozen=True, kw_only=True)
class StatsSettings(AugmentSettings, RecordSettings, FolderSettings):
    """Statistics"""

    rare: int = setting(10, "A class with fewer images than this is rare.", at_least=0)
    mask_thres: float = mask_thres_setting()
    near_duplicates: bool = setting(True, "Look for resized or re-encoded copies across splits, which decodes all.")
    json: bool = setting(False, "Print JSON, with every class.")
    dictionary: str | None = setting(None, "File of class names, for records that carry none.")
    encoding: str | None = encoding_setting("the dictionary")
    plugins: str = plugins_setting()
    contact_sheet: str | None = setting(None, "Draw training samples, as augmented, into this PNG or JPEG file.")
    overwrite: bool = overwrite_setting()
    samples: int = setting(24, "Samples on the contact sheet.", at_least=1, at_most=256)
    seed: int = setting(0, "Chooses the samples.", at_least=0)


@dataclass(frozen=True, kw_only=True)
class ConvertSettings(FolderSettings):
    """Output"""

    output: str = setting(REQUIRED, "Folder for the uncompressed records.")
    overwrite: bool = overwrite_setting()
