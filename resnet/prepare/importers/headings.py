"""The words with which people head the columns of pictures, labels, groups and splits."""

import re

from resnet.prepare.importers.values import class_value, is_class_value, plain, words_of
from resnet.records.checks import split_of

IMAGE_HEADINGS = re.compile(r"(image|img|picture|photo|file)s?(id|name|path|file|filename|index)?|path|name|id")
TAG_HEADINGS = re.compile(r"(finding|class)?(tag|label|class|classe|category|categorie|target|attributeid)s?(name)?")
# Words for what several pictures may show, and so for what a split must not divide.
PERSONS = "patient|subject|participant|donor|subj|sub|pat"
SUBJECTS = "case|study|exam|visit|lesion|specimen|slide|video|clip|session|series|sequence"
_IDENTIFIES = "id|uid|uuid|instanceuid|identifier|no|nr|num|number|name|code|key|ref|hash|pseudonym|file"
SUBJECT_HEADINGS = re.compile(rf"({PERSONS}|{SUBJECTS}|mrn|pid)\.?({_IDENTIFIES})?\.?")
_SPLITS = re.compile(r"(data|dataset)?(split|set|subset|partition|phase|usage)(name|type|id)?|(k|cv)?fold(id)?\d?")
_AROUND_SPLITS = re.compile(r"is|in|for|use|used|or|vs|set|flag|mask|idx|index|id|num|no|strat|stratified|cv|k|random")
_CELEBA_PARTITIONS = {"0": "train", "1": "val", "2": "test"}


def is_about_splits(heading: str) -> bool:
    """As in_train, is_valid and strat_fold are, but not train, train_station or test_tube."""
    core = [word for word in words_of(heading) if not _AROUND_SPLITS.fullmatch(word)]
    is_named = split_of(heading) or (core and all(split_of(word) or word in ("fold", "split") for word in core))
    return bool(_SPLITS.fullmatch(plain(heading)) or (is_named and plain(heading) != "train"))


def split_in(heading: str, text: str) -> str | None:
    """The split that a cell names, or that it marks under a heading such as is_valid."""
    marked = split_of(heading) or split_of(" ".join(w for w in words_of(heading) if not _AROUND_SPLITS.fullmatch(w)))
    if marked and is_class_value(text) and class_value(text) in (0, 1):
        return marked if class_value(text) else "val" if marked == "train" else "train"
    if plain(text) in ("trainval", "unassigned"):  # the latter as Google's Vertex AI writes it
        return "train"
    return split_of(text) or (_CELEBA_PARTITIONS.get(text) if plain(heading) == "partition" else None)


def split_in_name(name: str) -> str | None:
    """The split that a file is named after, as `train_labels` and `test-00001` are."""
    return next(filter(None, map(split_of, re.split(r"[\W_]+", name))), None)
