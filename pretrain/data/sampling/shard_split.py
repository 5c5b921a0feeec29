"""HDF5 shards as a training stream and the rows that are held out of it."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from pretrain.data.arrays import offsets_of
from pretrain.data.overlap import passage_size
from pretrain.data.sampling import leaks
from pretrain.data.sampling.hdf5_shards import MOST_COPIES, ShardSamples
from pretrain.data.sampling.order import EvalSet, Evaluated, TrainingData
from pretrain.errors import UserError
from pretrain.parallel import Group
from pretrain.store.digests import digest

_MOST_HELD_OUT = 1 << 20  # tokens


def shard_training_data(samples: ShardSamples, evaluated: Evaluated | None, cache: Path, group: Group) -> TrainingData:
    """Collective. Without `evaluated`, the last rows of each shard are held out."""
    settings, share = samples.settings, samples.settings.held_out_share
    if settings.data_weights:
        raise UserError("--data-weights does not apply to HDF5 shards")
    if not evaluated and len(samples) < 2:
        raise UserError("the HDF5 shards hold one sample, which is too few to hold any out")

    def sides(share: float) -> tuple[ShardSamples, Evaluated]:
        return (samples, evaluated) if evaluated else _hold_out(samples, share)

    def search(share: float) -> leaks.Arrays:
        (training, held), size = sides(share), passage_size(samples.counts, samples.tokenizer)
        found = held.passages(size).find_in(training.blocks(), MOST_COPIES)
        rows = np.unique(found.starts // (samples.width + 1))
        cost = 0 if evaluated else 1 - (len(training) - len(rows)) / len(samples)
        counts = training.count_tokens(rows)
        return {"rows": rows, "counts": counts, "cost": np.array(cost), "common": np.array(found.common_share)}

    found = None
    if settings.leave_out_passages:
        rule = evaluated.fingerprint if evaluated else [share, list(map(len, samples.shards))]
        key = [samples.tokenizer.fingerprint, samples.fingerprint, rule]
        group.on_root(lambda: bool(leaks.find_leaks(cache, key, share, search)))
        found = group.build(lambda: leaks.find_leaks(cache, key, share, search))
    training, held = sides(float(found["share"]) if found else share)
    identity = [samples.fingerprint, len(samples) - len(training)]
    if found and len(rows := found["rows"]):
        if len(rows) == len(training):
            raise UserError("every row of the HDF5 shards repeats the evaluation text: give other text as --eval-data")
        training = replace(training, skipped=rows, counts=training.counts - found["counts"])
        identity.append(digest(rows.tolist()))
    if found:
        leaks.describe(int(found["counts"].sum()), int(training.counts.sum()), float(found["common"]))
    return TrainingData(
        tokenizer=samples.tokenizer,
        fingerprint=digest(identity),
        documents=len(training),
        tokens=int(training.counts.sum()),
        token_counts=training.counts,
        eval_sets=held.sets,
        sources=[training],
        weights=(),
        seed=settings.seed,
    )


def _hold_out(samples: ShardSamples, share: float) -> tuple[ShardSamples, Evaluated]:
    held = max(min(int(share * len(samples)), _MOST_HELD_OUT // samples.width), 1)
    shares = np.diff(offsets_of(np.array([len(shard) for shard in samples.shards])) * held // len(samples))
    cuts = [(shard, len(shard) - int(share)) for shard, share in zip(samples.shards, shares, strict=True)]
    kept = [replace(shard, numbers=shard.numbers[:cut]) for shard, cut in cuts]
    tails = replace(samples, shards=[replace(shard, numbers=shard.numbers[cut:]) for shard, cut in cuts])
    counts = tails.count_tokens(np.arange(held))
    sets = {"held-out": EvalSet([replace(tails, counts=counts)])}
    return replace(samples, shards=kept, counts=samples.counts - counts), Evaluated(sets, digest(held))
