"""Sentence pairs: where a piece is split in two, and which text replaces the second segment of a random pair."""

from dataclasses import dataclass

import numpy as np

from pretrain.data.arrays import Flags, Ints, Keys, below, chance, draw, offsets_of, ranges
from pretrain.data.corpus.storage import Corpus
from pretrain.data.sampling.packing import Index
from pretrain.data.tokenize.tokenizer import WORD, Tokenizer

_ATTEMPTS = 6  # at finding a partner in another document
_ELSEWHERE = 2  # the score of such a partner; a distant one in the same document has 1
_SPLIT, _COIN, _TURN, _PARTNER, _PARTNER_SPLIT = range(5)  # the random streams of a piece


@dataclass(frozen=True)
class Pairer:
    corpus: Corpus
    index: Index
    tokenizer: Tokenizer
    max_length: int

    def pair(
        self, starts: Ints, lengths: Ints, sample: Ints, keys: Keys, spare: Ints
    ) -> tuple[Ints, Ints, Ints, Flags]:
        """For each piece: its first segment's length, its second's start and length, and whether that is random.

        `sample` is ascending and tells which pieces are packed together; `spare` is the room left in each one's sample.
        A piece of one token has no second segment.
        """
        first_lengths = lengths.copy()
        second_starts, second_lengths = starts + lengths, np.zeros_like(lengths)
        is_random = np.zeros(len(starts), dtype=bool)
        if len(long := np.flatnonzero(lengths > 1)):
            first_lengths[long], second_starts[long], second_lengths[long], is_random[long] = self._pair(
                starts[long], lengths[long], sample[long], keys[long], spare[long]
            )
        return first_lengths, second_starts, second_lengths, is_random

    def _pair(
        self, starts: Ints, lengths: Ints, sample: Ints, keys: Keys, spare: Ints
    ) -> tuple[Ints, Ints, Ints, Flags]:
        places, kinds = self._places(starts, lengths)
        best = _best(kinds, lengths, draw(keys, _SPLIT))
        true_starts = places[best]
        true_lengths = starts + lengths - true_starts

        # Pieces of one sample swap their second segments, which keeps the sample full and drops no text.
        leader = np.searchsorted(sample, sample)
        mates = np.bincount(sample)[sample]
        swaps = chance(draw(keys[leader], _COIN), 0.5)
        turn: Ints = np.where(swaps, 1 + below(draw(keys[leader], _TURN), np.maximum(mates - 1, 1)), 0)
        giver = (leader + (np.arange(len(starts)) - leader + turn) % mates).astype(np.int64)
        second_starts, second_lengths = true_starts[giver], true_lengths[giver]

        if len(alone := np.flatnonzero(swaps & (mates == 1))):
            second_starts[alone], second_lengths[alone] = self._from_elsewhere(
                true_starts[alone], true_lengths[alone], kinds[best[alone]], keys[alone], spare[alone]
            )

        # The label comes from the tokens: a corpus that repeats itself can offer the true continuation from elsewhere.
        common = np.minimum(true_lengths, second_lengths)
        differs = self.corpus.tokens[ranges(true_starts, common)] != self.corpus.tokens[ranges(second_starts, common)]
        is_random = np.logical_or.reduceat(differs, offsets_of(common)[:-1])
        return true_starts - starts, second_starts, second_lengths, is_random

    def _from_elsewhere(self, starts: Ints, lengths: Ints, kinds: Ints, keys: Keys, spare: Ints) -> tuple[Ints, Ints]:
        """Random second segments that begin and end at the same kinds of break, so that only their meaning differs."""
        partner_starts, partner_lengths, found = self._partners(starts, draw(keys, _PARTNER))
        places, partner_kinds = self._places(partner_starts, partner_lengths)
        ends = self.index.text_end(partner_starts)
        finishes = self.index.text_end(starts) == starts + lengths
        room = lengths + spare * finishes

        owner = np.repeat(np.arange(len(starts)), partner_lengths)
        to_end = ends[owner] - places
        ends_alike = np.where(finishes[owner], to_end <= room[owner], to_end >= room[owner])
        scores = 4 * (partner_kinds == kinds[owner]) + 2 * (partner_kinds > 0) + ends_alike
        chosen = places[_best(scores, partner_lengths, draw(keys, _PARTNER_SPLIT))]
        return np.where(found, chosen, starts), np.where(found, np.minimum(room, ends - chosen), lengths)

    def _partners(self, positions: Ints, keys: Keys) -> tuple[Ints, Ints, Flags]:
        """Random pieces of other documents or, failing that, from far away in the same one."""
        # The first try nearly always serves, and every other may cost a read from the disk.
        starts, lengths, scores = self._best_partners(positions, keys, 1)
        if len(again := np.flatnonzero(scores < _ELSEWHERE)):
            starts[again], lengths[again], scores[again] = self._best_partners(positions[again], keys[again], _ATTEMPTS)
        return starts, lengths, scores > 0

    def _best_partners(self, positions: Ints, keys: Keys, attempts: int) -> tuple[Ints, Ints, Ints]:
        document = self.corpus.offsets.searchsorted(positions, "right")[:, None]
        offsets = self.corpus.offsets.unchecked  # the search has checked those on both sides of each position
        candidates = below(draw(keys[:, None], np.arange(attempts)), len(self.index))  # [pieces, attempts]
        starts, lengths = self.index.longest_piece(candidates)
        elsewhere = (starts < offsets[document - 1]) | (starts >= offsets[document])
        scores = np.where(elsewhere, _ELSEWHERE, np.abs(starts - positions[:, None]) > 2 * self.max_length)
        best = np.arange(len(positions)), scores.argmax(axis=1)
        return starts[best], lengths[best], scores[best]

    def _places(self, starts: Ints, lengths: Ints) -> tuple[Ints, Ints]:
        """Every position of these pieces, and the kind of break before it: -1 at a piece's start."""
        places = ranges(starts, lengths)
        kinds = self.tokenizer.breaks(self.corpus.tokens[places]).astype(np.int64)
        firsts = offsets_of(lengths)[:-1]
        # The kind of the second place would depend on the piece before, which differs from one batch to another.
        seconds = firsts[lengths > 1] + 1
        kinds[seconds] = np.minimum(kinds[seconds], WORD)
        kinds[firsts] = -1
        return places, kinds


def _best(scores: Ints, lengths: Ints, keys: Keys) -> Ints:
    """The index of the highest score in each run; ties are broken at random."""
    firsts = offsets_of(lengths)[:-1]
    top = np.flatnonzero(scores == np.repeat(np.maximum.reduceat(scores, firsts), lengths))
    bounds = np.searchsorted(top, offsets_of(lengths))
    best: Ints = top[bounds[:-1] + below(keys, np.diff(bounds))]
    return best
