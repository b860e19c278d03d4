"""fastloader's own datasets, also in `Subset` and `ConcatDataset`, run on the native lane."""

from fastloader.contract.declined import Declined
from fastloader.contract.reader import NativeDataset
from fastloader.pool.job import Job
from fastloader.shortcuts.decision import Decision, Where
from fastloader.shortcuts.native.sources import native_source, own_source
from fastloader.survey.holdings import Survey


def decide(job: Job, survey: Survey, where: Where) -> Decision | None:
    if not (where.may_be_native and survey.readers):
        return None
    for leaf in survey.leaves:
        if not isinstance(leaf, NativeDataset):
            raise Declined(f"{type(leaf).__name__} is not one of fastloader's datasets")
    return Decision(source=native_source(job, where, own_source))


def why_not_native(dataset: NativeDataset) -> str | None:
    """Answers for one of our datasets, under a loader with the usual arguments."""
    try:
        own_source(dataset, None)
    except Declined as why:
        return str(why)
    return None
