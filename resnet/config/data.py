"""Settings of `resnet data download`, `verify`, `stats` and `convert`."""

from dataclasses import dataclass

from resnet.config.declare import REQUIRED, setting
from resnet.config.execution import RankSettings
from resnet.config.inputs import AugmentSettings
from resnet.config.labels import mask_thres_setting
from resnet.config.records import RecordSettings
from resnet.config.shared import encoding_setting, max_rejects_setting, overwrite_setting, plugins_setting


@dataclass(frozen=True, kw_only=True)
class DownloadSettings(RankSettings):
    """Download"""

    url_list: str = setting(REQUIRED, "File of `URL index:confidence ...` lines.")
    encoding: str | None = encoding_setting("the URL list")
    im_list: str = setting(REQUIRED, "Image list to write, with paths relative to --save_dir.")
    overwrite: bool = overwrite_setting()
    save_dir: str = setting(REQUIRED, "Folder for the images.")
    num_threads: int = setting(16, "Transfers at once on each rank.", at_least=1, at_most=1024)
    per_host: int = setting(8, "Most transfers at once from one host, divided among the ranks.", at_least=1)
    timeout: float = setting(30.0, "Seconds that one URL may take in all.", above=0)
    max_megabytes: float = setting(50.0, "Largest file to accept.", above=0, at_most=1024)
    retries: int = setting(3, "Further tries when a server is busy or breaks off.", at_least=0, at_most=20)
    max_wait: float = setting(120.0, "Longest Retry-After to wait for, in seconds.", at_least=0)
    placeholder_copies: int = setting(
        10, "A picture served for this many URLs is a placeholder. 0 keeps all pictures.", at_least=0
    )
    max_rejects: float = max_rejects_setting("URLs gives no image")
    max_retryable: float = setting(
        1.0, "Exit with 75 if a larger share of the live URLs is left to try again.", at_least=0, at_most=1
    )
    retry_failed: bool = setting(False, "Also try again the URLs that failed for good in an earlier run.")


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
    near_duplicates: bool = setting(
        True, "Look for resized or re-encoded copies across splits. That may decode every image."
    )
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
