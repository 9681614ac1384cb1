"""Settings of `resnet data build`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from resnet.config.declare import REQUIRED, Alias, Settings, setting
from resnet.config.labels import label_kind_setting, minus_one_setting, unlisted_setting
from resnet.config.pictures import PictureSettings, channels_setting
from resnet.config.records import MAX_CLASSES, keep_copies_setting
from resnet.config.shared import encoding_setting, max_rejects_setting
from resnet.errors import UserError

AUTO, NONE = "auto", "none"  # These may stand in place of a column's name.
FORMATS = (
    "auto",
    "list",
    "folders",
    "csv",
    "openimages",
    "json",
    "excel",
    "parquet",
    "coco",
    "voc",
    "cvat",
    "sidecars",
)


def _truth(value: Any) -> str:
    """This is text and no switch, since the original builder's flag takes its value as the next word."""
    if str(value).lower() not in ("true", "false", "1", "0"):
        raise ValueError("use True or False")
    return "True" if str(value).lower() in ("true", "1") else "False"


@dataclass(frozen=True, kw_only=True)
class AnnotationSettings(Settings):
    """Input"""

    list: str | None = setting(
        None,
        "The labels: an image list or a folder of them, a table (CSV, Excel, Parquet, JSON or JSON lines), COCO JSON, "
        "CVAT XML, VOC XML (a folder, or a file of ImageSets), a folder with a label file for each image, or an "
        "archive of any of these. Without it, --images holds a folder per class.",
    )
    images: str | None = setting(
        None, "Folder or archive that image paths start from. Default: found beside the labels.", short="im"
    )
    channels: str | None = channels_setting()
    format: str = setting("auto", "Kind of the labels.", choices=FORMATS)
    encoding: str | None = encoding_setting("the text files")
    dictionary: str | None = setting(None, "File of class names, which fixes their indices.")
    class_num: int | None = setting(
        None, "Number of classes. Default: from the dictionary or labels.", at_least=1, at_most=MAX_CLASSES, short="cls"
    )
    add_ancestors: bool = setting(False, "Give each label's ancestors in the dictionary's hierarchy its confidence.")
    single_label: bool | None = setting(
        None,
        "Each image has exactly one class. Default: true if the labels have one column or list, with one class for "
        "every image.",
    )
    label_offset: int | None = setting(
        None, "Index of the first class in the labels: 1 if they count from 1. Default: 0.", at_least=0
    )
    label_kind: str | None = label_kind_setting()
    minus_one: str | None = minus_one_setting()
    unlisted: str | None = unlisted_setting()
    corrections: str | None = setting(
        None, "Table with the columns image, class and label, which overrules the labels. `resnet review` makes one."
    )
    keep_repeats: bool = setting(False, "Make a record of every row. Default: the rows of one image are joined.")


@dataclass(frozen=True, kw_only=True)
class SplitSettings(Settings):
    """Splits"""

    val_list: str | None = setting(
        None, "Labels of the validation set, or only the names of its images. The output then has train/ and val/."
    )
    val_images: str | None = setting(None, "Images of the validation set. Default: as for the training set.")
    val_fraction: float = setting(
        0.0, "Share of the images to set aside. The output then has train/ and val/.", at_least=0, below=1
    )
    test_list: str | None = setting(None, "Labels of the test set, or only the names of its images. It goes to test/.")
    test_images: str | None = setting(None, "Images of the test set. Default: as for the training set.")
    test_fraction: float = setting(0.0, "Share of the images to set aside in test/.", at_least=0, below=1)
    folds: int | None = setting(
        None, "Divide the training set into this many folds, for `train --fold`.", at_least=2, at_most=1000
    )
    stratify: bool = setting(False, "Give every split and fold that is drawn its share of each class.")
    splits_from: str | None = setting(
        None, "Records of an earlier build. Its images keep their splits, and new images are drawn in the same way."
    )
    near_copies: bool = setting(True, "Find resized, mirrored and re-encoded copies. Otherwise only equal files count.")
    keep_copies: bool = keep_copies_setting()

    @property
    def draws(self) -> str:
        """Return the flags that ask for a split to be drawn."""
        names = ("val_fraction", "test_fraction", "folds")
        return " ".join(f"--{name}={value}" for name in names if (value := getattr(self, name)))


@dataclass(frozen=True, kw_only=True)
class TableSettings(Settings):
    """Tables"""

    image_column: str | None = setting(None, "Column of image paths. Default: detected.")
    tag_column: str | None = setting(
        None, "Columns of labels, by heading or number: tags, grades, or 0 and 1. Default: detected."
    )
    tag_separator: str | None = setting(
        None, "What stands between tags: a character, space or none. Default: detected."
    )
    skip_columns: str | None = setting(None, "Columns and keys that hold no labels, split by commas; or none.")
    confidence_column: str | None = setting(None, "Column that gives each row's tags a confidence. Default: detected.")
    split_column: str | None = setting(
        None,
        "Column that puts each image in train, val or test, such as is_valid; or none. Default: detected.",
    )
    group_column: str | None = setting(
        None,
        "Column that names each image's patient or scene; or auto, or none. A group stays within one split and fold. "
        "Default: an identifier that repeats in the table or the paths.",
    )
    sheet: str | None = setting(None, "Sheet of a workbook. Default: the one that names images.")
    val_sheet: str | None = setting(None, "Sheet with the validation set, in --val_list or else in --list.")


@dataclass(frozen=True, kw_only=True)
class OriginalBuilderSettings(Settings):
    """Flags of the original builder"""

    indexs: str | None = setting(None, "(-idx) Folder of image lists; each gives one shard, K.tfrecords.", short="idx")
    start_index: int = setting(0, "(-sidx) K of the first list.", at_least=0, short="sidx")
    one_hot: str | None = setting(
        None, "(-one) True: the same as --dense. False: as --single_label.", parse=_truth, short="one"
    )


@dataclass(frozen=True, kw_only=True)
class BuildSettings(OriginalBuilderSettings, PictureSettings, TableSettings, SplitSettings, AnnotationSettings):
    """Output"""

    output: str = setting(REQUIRED, "Folder for the shards.", short="tfs")
    seed: int = setting(0, "Seed of the shuffle and of the split.", at_least=0, below=2**63)
    shards: int | None = setting(None, "Number of training shards. Default: from --shard_size.", at_least=1)
    shard_size: int = setting(2048, "Most records in a shard.", at_least=1)
    max_side: int | None = setting(None, "Shrink images whose longer side has more pixels than this.", at_least=1)
    lossless: bool = setting(False, "Store converted or shrunk images as PNG, not as JPEG of quality 95.")
    dense: bool = setting(False, "Write the original ML-Images records, with a float for every class.")
    max_rejects: float = max_rejects_setting("images is rejected")
    overwrite: bool = setting(False, "Replace records in --output that came from other labels or pictures.")
    workers: int | None = setting(
        None, "Images converted at once on each rank. Default: its cores.", at_least=1, at_most=1024
    )

    ALIASES: ClassVar[Mapping[str, Alias]] = {
        "annotations": Alias("list", "The same as --list."),
        "tfrecords": Alias("output", "(-tfs) The same as --output."),
        "num_class": Alias("class_num", "(-cls) The same as --class_num."),
    }

    def check(self) -> None:
        if not self.output:
            raise UserError("--output is empty; name a folder for the shards")
        if not (self.has_label_files or (self.corrections and self.dictionary)):
            alone = "; for --corrections alone, give --dictionary" * bool(self.corrections)
            raise UserError(f"give --list=LABELS, or --images=DIR with a folder per class{alone}")
        if not self.has_label_files and (self.val_list or self.val_images or self.test_list or self.test_images):
            raise UserError("a held-out set of your own needs labels to train on; give --list or --images")
        own_val, own_test = self.val_list or self.val_images or self.val_sheet, self.test_list or self.test_images
        has_splits = self.val_list or self.val_images or own_test or self.draws or self.splits_from
        if self.indexs and (self.list or has_splits or self.shards):
            raise UserError("-idx makes one shard of each list; use --list=DIR to split or to choose the shards")
        if self.indexs and self.corrections:
            raise UserError("-idx makes one shard of each list as it is; use --list=DIR with --corrections")
        if self.start_index and not self.indexs:
            raise UserError("-sidx numbers the shards of -idx; drop it, or give -idx")
        if self.val_fraction and own_val:
            raise UserError("--val_fraction and a validation set of your own exclude each other; drop one")
        if self.test_fraction and own_test:
            raise UserError("--test_fraction and a test set of your own exclude each other; drop one")
        if self.folds and (self.val_fraction or own_val):
            raise UserError("each of the --folds is the validation set in turn; drop the other validation set")
        if self.val_fraction + self.test_fraction >= 1:
            raise UserError(f"{self.draws} leaves no image for training; lower them")
        if self.stratify and not (self.draws or self.splits_from):
            raise UserError("--stratify shapes a split that is drawn; add --val_fraction, --test_fraction or --folds")
        if self.list and self.test_images and not self.test_list:
            raise UserError("--test_images needs its labels; add --test_list")
        if self.list and self.val_images and not (self.val_list or self.val_sheet):
            raise UserError("--val_images needs its labels; add --val_list")
        if self.split_column not in (None, NONE) and (not self.list or self.format == "folders"):
            raise UserError("--split_column divides the table of --list; give that")
        if self.unlisted == "ignore" and (self.wants_dense or self.wants_single_label):
            raise UserError("--unlisted=ignore needs sparse multi-label records; drop --dense and --single_label")
        if self.add_ancestors and not self.dictionary:
            raise UserError("--add_ancestors needs a hierarchy; add --dictionary")
        if self.wants_single_label and (self.wants_dense or self.add_ancestors):
            raise UserError("single labels leave no room for --dense or --add_ancestors; drop one")

    @property
    def has_label_files(self) -> bool:
        """Otherwise the corrections are the only labels."""
        return bool(self.list or self.indexs or self.images)

    @property
    def wants_dense(self) -> bool:
        return self.dense or self.one_hot == "True"

    @property
    def wants_single_label(self) -> bool | None:
        return True if self.one_hot == "False" else self.single_label
