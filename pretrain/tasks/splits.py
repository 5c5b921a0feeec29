"""Keeps the training, dev and test examples apart: what is scored was not trained on, and chose nothing."""

import logging
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from itertools import chain, compress

import numpy as np

from pretrain.data.arrays import Flags, Ints, offsets_of
from pretrain.errors import UserError
from pretrain.tasks.copies import joined_by, number_texts
from pretrain.tasks.read.examples import Examples, Splits
from pretrain.tasks.settings import TaskSettings
from pretrain.tasks.task import Task

log = logging.getLogger(__name__)

_Keys = list[list[Hashable]]  # for each example. Two examples that share a key are copies


def separate(task: Task, settings: TaskSettings) -> Splits:
    """The task's splits, with copies in one group, with what has been seen marked, and parts held out as needed."""
    texts = {name: task.questions(examples) for name, examples in task.splits.items()}
    numbers = number_texts(text for split in texts.values() for text in chain(*chain(*split)))

    def keys_of(name: str, table: dict[str, int]) -> _Keys:
        return [[tuple(table[text] for text in question) for question in own] for own in texts[name]]

    def copy_keys(name: str) -> _Keys:
        """A few other words that change the label make another example, as in a contrast set."""
        rows = zip(keys_of(name, numbers.same), keys_of(name, numbers.near), task.kinds(splits[name]), strict=True)
        return [[*same, *((each, frozenset(kinds)) for each in near)] for same, near, kinds in rows]

    splits = {name: _grouped(examples, keys_of(name, numbers.related)) for name, examples in task.splits.items()}
    keys = {name: copy_keys(name) for name in splits}
    if "test" not in splits:
        held = _hold_out(task, splits["train"], settings, "--test")
        keys |= {name: list(compress(keys["train"], rows)) for name, rows in (("train", ~held), ("test", held))}
        splits |= {"train": splits["train"].take(~held), "test": _part(splits["train"], held)}
    trained = keys["train"] if settings.epochs else []
    splits["test"] = replace(splits["test"], seen=_rows_in(keys["test"], trained))
    if "dev" in splits:
        # What dev shares with the test is taken from dev, so that the test stays whole.
        chooses = settings.dev_chooses
        splits["dev"] = replace(splits["dev"], seen=_rows_in(keys["dev"], trained + keys["test"] * chooses))
        if chooses and len(splits["dev"].seen) > 0.9 * len(splits["dev"]):
            tested = len(_rows_in(keys["dev"], keys["test"])) > len(splits["dev"]) / 2
            raise UserError(
                f"--dev {settings.dev} would choose the rate or the seed, but {len(splits['dev'].seen):,} of its "
                f"{len(splits['dev']):,} examples are also in {'--test' if tested else '--train'}: "
                "give other examples, or leave --dev out"
            )
    elif settings.tunes:
        train = splits["train"]
        held = _hold_out(task, train, settings, "--dev or --learning-rate")
        splits = {"train": train.take(~held), "dev": _part(train, held), "test": splits["test"]}
    _report(splits, settings)
    return splits


def sizes(splits: Splits) -> dict[str, int]:
    """For a result: the examples of each split, how many have been seen in another, and the spans that do not fit."""
    examples = {f"{name}_examples": len(each) for name, each in splits.items()}
    examples |= {f"{name}_unaligned": each.unaligned for name, each in splits.items() if each.unaligned is not None}
    return examples | {f"{name}_seen": len(each.seen) for name, each in splits.items() if name != "train"}


def _grouped(examples: Examples, keys: _Keys) -> Examples:
    given = examples.groups or range(len(examples))
    return replace(examples, groups=joined_by([[group, *own] for group, own in zip(given, keys, strict=True)]))


def _rows_in(keys: _Keys, others: _Keys) -> list[int]:
    known = set(chain.from_iterable(others))
    return [row for row, own in enumerate(keys) if not known.isdisjoint(own)]


def _part(train: Examples, held: Flags) -> Examples:
    """What does not fit is counted for the file, under --train."""
    return replace(train.take(held), unaligned=None)


def _hold_out(task: Task, train: Examples, settings: TaskSettings, flags: str) -> Flags:
    if not (held := _held_out(train.shuffled_groups(), task.kinds(train))).any():
        raise UserError(f"{settings.train} has too few different examples to hold a part out: give {flags}")
    return held


def _held_out(groups: Ints, kinds: Sequence[Collection[Hashable]]) -> Flags:
    """[examples]: a tenth of the groups, but a fifth of few and 2,000 at most. The choice does not depend on --seed.

    A group counts under the rarest of its kinds. Each kind gives its share, and keeps a group for training. Where there
    is room, each gives at least one.
    """
    count = groups.max() + 1
    wanted = np.clip(count / 10, min(count / 5, 200), 2000)
    ranks = {kind: rank for rank, (kind, _) in enumerate(Counter(chain.from_iterable(kinds)).most_common()[::-1])}
    rarest = np.full(count, len(ranks))
    np.minimum.at(rarest, groups, [min(map(ranks.__getitem__, own), default=len(ranks)) for own in kinds])
    counts = np.unique(rarest, return_counts=True)[1]
    quotas = np.diff(np.ceil(offsets_of(counts) * wanted / count - 1e-9))
    quotas = np.minimum(np.maximum(quotas, 2 * len(counts) <= wanted), counts - 1)
    held = np.zeros(count, bool)
    held[np.argsort(rarest, kind="stable")] = np.arange(count) < (offsets_of(counts)[:-1] + quotas).repeat(counts)
    return held[groups]


def _report(splits: Splits, settings: TaskSettings) -> None:
    uses = {"train": "to train on", "dev": "for --dev" if settings.dev else "held out as dev"}
    uses["test"] = "to test" if settings.test else "held out to test"
    log.info("Data     %s", ", ".join(f"{len(each):,} examples {uses[name]}" for name, each in splits.items()))
    for name, examples in splits.items():
        seen, rest = len(examples.seen), len(examples) - len(examples.seen)
        if seen and rest:
            elsewhere = "--train" if name == "test" else "--train or --test"
            log.info("Overlap  %d %s examples are also in %s, so the other %d are scored", seen, name, elsewhere, rest)
        elif seen:
            log.warning("every example of --%s is also in --train, so its scores measure only the fit", name)
