"""Whether the runs' scores are of the same pictures and labels."""

from collections.abc import Collection, Iterator, Sequence

from resnet.report.compare.runs import SPLITS, Run, ScoredSet
from resnet.report.html import some

_MOST_NAMED = 6
Sets = list[list[Run]]  # for each set, the runs that were scored on it


def sets_of(runs: Sequence[Run], split: str, ignored: Collection[str]) -> Sets:
    """The folds of one cross-validation count as one set."""
    sets: Sets = []
    for run in sorted((run for run in runs if split in run.sets), key=lambda run: run.sets[split].fold or 0):
        for members in sets:
            if _belongs(run.sets[split], [member.sets[split] for member in members], "data_dir" in ignored):
                members.append(run)
                break
        else:
            sets.append([run])
    return sets


def _belongs(one: ScoredSet, members: Sequence[ScoredSet], is_anywhere: bool) -> bool:
    def has_same_source(other: ScoredSet) -> bool:
        return is_anywhere or one.source == other.source

    def is_same(other: ScoredSet) -> bool:
        if one.pictures and other.pictures:
            return (one.pictures, one.labels) == (other.pictures, other.labels)
        return one.images == other.images and has_same_source(other)

    if rivals := [other for other in members if other.fold == one.fold]:
        return all(map(is_same, rivals))
    return one.fold is not None and any(other.fold is not None and has_same_source(other) for other in members)


def set_column(groups: Sequence[Sequence[Run]], sets: Sets) -> list[str]:
    """The numbers of the sets that each group was scored on."""
    return [
        ",".join(f"#{number}" for number, members in enumerate(sets, 1) if any(run in members for run in group)) or "-"
        for group in groups
    ]


def set_warnings(sets: Sets, split: str) -> Iterator[str]:
    if len(sets) > 1:
        first = sets[0][0].sets[split]
        described = [
            f"#{number} ({_names(members)}) has {_described(members[0].sets[split], first)}"
            for number, members in enumerate(sets, 1)
        ]
        verdict = "differ, so their scores cannot be compared" if _surely_differ(sets, split) else "may differ"
        yield f"The {SPLITS[split]} sets {verdict}: {some(described, _MOST_NAMED, '; ')}."
    runs = [run for members in sets for run in members]
    folds = [run.sets[split].fold for run in runs]
    if unknown := [run for run in runs if not run.sets[split].pictures and folds.count(run.sets[split].fold) > 1]:
        yield (
            f"The {SPLITS[split]} scores of {_names(unknown)} have no digest of their pictures and labels, so only "
            f"the records' path and number were checked; `resnet evaluate --split={split}` records one."
        )


def _surely_differ(sets: Sets, split: str) -> bool:
    """Without digests, records in two places may be copies."""
    found = [members[0].sets[split] for members in sets]
    return sum(bool(one.pictures) for one in found) > 1 or len({(one.images, one.fold) for one in found}) > 1


def _described(one: ScoredSet, first: ScoredSet) -> str:
    if one is not first and one.pictures and first.pictures:
        if one.pictures == first.pictures:
            return "the pictures of #1 with other labels"
        return f"{one.images:,} pictures, not the same as those of #1"
    return f"{one.images:,} pictures from {one.source}"


def _names(runs: Sequence[Run]) -> str:
    return some([run.name for run in runs], _MOST_NAMED)
