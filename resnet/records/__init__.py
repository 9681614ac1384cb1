"""Random access to TFRecord files, ours and other people's. Never loads TensorFlow."""

from resnet.records.dataset import Dataset
from resnet.records.framing import BadRecord
from resnet.records.opening import open_dataset, open_splits
from resnet.records.schema import Record
from resnet.records.sources import Source, find_source, find_splits

__all__ = ["BadRecord", "Dataset", "Record", "Source", "find_source", "find_splits", "open_dataset", "open_splits"]
