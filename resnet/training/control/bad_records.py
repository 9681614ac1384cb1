"""Name and count each unreadable record once, and stop the run when there are too many."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from resnet.comm.world import SharedError
from resnet.config.rejects import over_limit
from resnet.config.resolved import Limits
from resnet.records import Dataset
from resnet.training.control.checkpoint_saver import CheckpointSaver
from resnet.training.state import TrainState

log = logging.getLogger(__name__)
Unreadable = Mapping[int, str]  # why, by the record's number


@dataclass(frozen=True)
class BadRecords:
    limits: Limits
    datasets: Mapping[str, Dataset]
    state: TrainState
    saver: CheckpointSaver
    is_root: bool

    def uncounted(self, split: str, records: Unreadable) -> Unreadable:
        return {record: why for record, why in records.items() if f"{split} {record}" not in self.state.bad_records}

    def count(self, split: str, records: Unreadable) -> None:
        """Collective, with the records of all ranks."""
        counted, new = self.state.bad_records, self.uncounted(split, records)
        for record, why in sorted(new.items()):
            counted.append(f"{split} {record}")
            if self.is_root:
                place = self.datasets[split].locate(record)
                log.warning("WARNING: skipping %s: %s (%d so far)", place, why, len(counted))
        if new and (problem := self._too_many(split)):
            del counted[-len(new) :]  # so that the same command meets them again, and stops again
            self.saver.save_and_wait()
            raise SharedError(f"{problem}; step {self.state.step} is saved, and `resnet data verify` lists the records")

    def _too_many(self, split: str) -> str | None:
        counted, limit, total = self.state.bad_records, self.limits.max_bad_records, len(self.datasets[split])
        if len(counted) > limit:
            return f"{len(counted)} records are unreadable, more than --max_bad_records={limit}: mend them, or raise it"
        own = sum(name.startswith(split) for name in counted)
        excess = over_limit(own, total, self.limits.max_rejects)
        return excess and f"{own} of the {total} records in {split} are unreadable; {excess}"
