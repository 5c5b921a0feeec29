"""The data of each phase. A source that several phases draw from is one stream, which each takes up where it stood."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pretrain.config.data import PAIRS, DataSettings
from pretrain.config.settings import Settings, flag
from pretrain.data import EvalSet, Tokenizer, TrainingData, load_data
from pretrain.data.arrays import digest
from pretrain.data.cache import build_once, cache_folder
from pretrain.data.load import _names
from pretrain.data.read.folders import is_corpus
from pretrain.data.sampling.mixture import Mixture
from pretrain.data.sampling.samples import Samples
from pretrain.parallel import Group
from pretrain.plan.timeline import Timeline

log = logging.getLogger(__name__)

_SHAPE = {"max_seq_length", "objective", "short_sequence_share"}  # these decide how any text becomes samples
_READING = ("text_column", "encoding", "document_break", "data_format")
_LEAST_UNITS = 1 << 20  # that weights are rounded to


@dataclass(frozen=True)
class Blend:
    """What one phase draws from."""

    sources: Sequence[Samples]
    names: Sequence[str]  # equal for two sources that have the same samples
    shares: Sequence[int]

    @property
    def samples_per_epoch(self) -> int:
        return sum(map(len, self.sources))

    @property
    def fingerprint(self) -> str:
        return digest([self.names, self.shares])


@dataclass(frozen=True)
class _Source:
    """Some --data arguments that were first read together, and are therefore drawn from together."""

    arguments: tuple[str, ...]
    reading: dict[str, Any]  # the settings of the data that they were first read with
    part: slice  # which of that reading's corpora they are


def load_phases(
    phases: Sequence[Settings], objectives: Sequence[str], tokenizer: Mapping[str, Any], group: Group
) -> tuple[TrainingData, list[Blend]]:
    """Collective. The first phase's data, with the evaluation sets of the whole run, and every phase's blend.

    `tokenizer` holds the settings that give the model's tokenizer. Only the first phase's text can go into a new one.
    """
    loaded: dict[str, TrainingData] = {}

    def load(reading: dict[str, Any]) -> TrainingData:
        if (key := repr(sorted(reading.items()))) not in loaded:
            loaded[key] = load_data(DataSettings.model_construct(**reading), group, leave_out=[phases[0].output_dir])
        return loaded[key]

    readings = [
        each.model_dump(include=set(DataSettings.model_fields)) | {"objective": objective}
        for each, objective in zip(phases, objectives, strict=True)
    ]
    first, arguments = readings[0] | dict(tokenizer), phases[0].data
    first |= {"data_weights": (1.0,) * len(arguments)} if phases[0].data_temperature else {}
    data = load(first)
    known = [_Source(arguments, first, slice(None))]
    if (
        len(arguments) > 1
        and (first["data_weights"] or all(map(is_corpus, map(Path, arguments))))
        and len(arguments) == len(data.sources)
    ):
        known = [_Source((each,), first, slice(number, number + 1)) for number, each in enumerate(arguments)]

    blends = []
    for phase, reading in zip(phases, readings, strict=True):
        if phase is not phases[0]:
            reading |= {"tokenizer": _saved(data.tokenizer, phase, group), "vocab_size": None, "data_weights": ()}
        chosen = _sources_of(phase, reading, known)
        for name in _READING:
            if all(reading[name] != each for each in (first[name], *(source.reading[name] for source in chosen))):
                log.warning("%s %s has no effect on data that an earlier phase has read", flag(name), reading[name])
        shape = {name: reading[name] for name in _SHAPE}
        corpora = [load(source.reading | shape).sources[source.part] for source in chosen]
        blends.append(_blend(phase, chosen, corpora, reading["objective"].endswith(PAIRS)))

    if len(known) > 1 and not phases[0].eval_data and phases[0].conventions > 1:
        shape = {name: first[name] for name in (*_SHAPE, "mask_rate", "eval_mask_rate", "whole_word_masking")}
        held_out = [load(source.reading | shape).eval_sets["held-out"].sources[source.part] for source in known]
        names = _names(["held-out", *((*source.arguments, "built-in")[0] for source in known)])[1:]
        sets = {name: EvalSet(each) for name, each in zip(names, held_out, strict=True) if any(map(len, each))}
        data = replace(data, eval_sets=data.eval_sets | sets)
    return data, blends


def mixtures(timeline: Timeline, blends: Sequence[Blend], data: TrainingData) -> list[TrainingData | Mixture]:
    """The order of each phase's samples."""
    streams: dict[str, int] = {}
    consumed: Counter[str] = Counter()
    found: list[Mixture] = []
    for phase, blend in zip(timeline.phases, blends, strict=True):
        if not found or blend.fingerprint != blends[phase.index - 1].fingerprint:
            if found:
                taken = found[-1].taken(phase.first_sample - found[-1].first)
                consumed.update(dict(zip(blends[phase.index - 1].names, taken, strict=True)))
            numbers = [streams.setdefault(name, len(streams)) for name in blend.names]
            places = [consumed[name] for name in blend.names]
            mixture = Mixture(blend.sources, blend.shares, numbers, places, phase.first_sample, data.seed)
        found.append(mixture)
    # The first release shuffled several sources as one, which leaves no place to take up.
    return [data if timeline.plan.conventions == 1 and each.first == 0 else each for each in found]


def _sources_of(phase: Settings, reading: dict[str, Any], known: list[_Source]) -> list[_Source]:
    """Adds the arguments that are new to `known`."""
    is_weighted, left, chosen = bool(phase.data_weights or phase.data_temperature), list(phase.data), []
    for source in known:
        is_whole = set(source.arguments) <= set(left) if source.arguments else not phase.data
        if is_whole and (len(source.arguments) < 2 or not is_weighted):
            chosen.append(source)
            left = [each for each in left if each not in source.arguments]
    for argument in dict.fromkeys(left):
        if any(argument in source.arguments for source in known):
            log.warning(
                "the first phase reads %s and its other files as one source, so a later phase starts it anew: "
                "give the first phase data_weights, or prepare each by itself",
                argument,
            )
        known.append(_Source((argument,), reading | {"data": (argument,)}, slice(None)))
        chosen.append(known[-1])
    return chosen


def _blend(phase: Settings, chosen: Sequence[_Source], corpora: Sequence[Sequence[Samples]], pairs: bool) -> Blend:
    sources = [corpus for each in corpora for corpus in each]
    prints = [source.fingerprint for source in sources]
    names = [f"{each} {prints[:n].count(each)} {phase.max_seq_length} {pairs}" for n, each in enumerate(prints)]
    sizes = [sum(map(len, each)) for each in corpora]
    if phase.data_temperature:
        weights = [(size / max(sizes)) ** (1 / phase.data_temperature) for size in sizes]
    elif phase.data_weights:
        by_argument = list(zip(phase.data, phase.data_weights, strict=True))
        weights = [
            sum(weight for argument, weight in by_argument if argument in source.arguments)
            / sum(other.arguments == source.arguments for other in chosen)
            for source in chosen
        ]
    else:
        return Blend(sources, names, [len(source) for source in sources])
    unit = max(_LEAST_UNITS, sum(sizes)) / sum(weights)
    parts = zip(weights, sizes, corpora, strict=True)
    shares = [
        len(one) and max(1, round(unit * weight * len(one) / size)) for weight, size, each in parts for one in each
    ]
    return Blend(sources, names, shares)


def _saved(tokenizer: Tokenizer, settings: Settings, group: Group) -> str:
    folder = cache_folder(settings.cache_dir, group) / "tokenizers" / tokenizer.fingerprint
    group.on_root(lambda: build_once(folder, tokenizer.save))
    return str(folder)
