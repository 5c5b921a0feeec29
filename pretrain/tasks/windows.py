"""Texts of any length as sequences that a model can take, in which the tokens whose output is wanted are marked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from pretrain.data import Tokenizer
from pretrain.data.arrays import Flags, Ints, offsets_of, ranges
from pretrain.data.tokenize.encode import encode_in_batches
from pretrain.data.tokenize.huggingface import PythonTokenizer
from pretrain.data.tokenize.starts import encode_starts
from pretrain.tasks.encoding import EncodedTexts, framed, laid_out, special_count
from pretrain.tasks.text_setup import TextSetup
from pretrain.tasks.words import word_offsets

_OVERLAP = 128  # tokens, between two windows of a question's context, as in BERT's recipe for SQuAD
_OF_A_WORD = 1000  # characters in which its parts are looked for


def equal_parts(setup: TextSetup, texts: Sequence[str]) -> tuple[EncodedTexts, Ints]:
    """Each text in as few parts as will fit, and how many that is."""
    ids, lengths = encode_in_batches(list(texts), setup.tokenizer.as_stock)
    counts = np.maximum(1, -(-lengths // (setup.max_length - special_count(setup.tokenizer, 1))))
    whole = np.split(ids.astype(np.int64), offsets_of(lengths)[1:-1])
    parts = (np.array_split(own, count) if count > 1 else [own] for own, count in zip(whole, counts, strict=True))
    return laid_out(setup.tokenizer, setup.config, [[part] for own in parts for part in own]), counts


def listed_words(
    tokenizer: Tokenizer, sentences: Sequence[Sequence[str]], room: int, in_parts: Flags | None = None
) -> EncodedTexts:
    """Each word's first piece is marked with the word's number. A word is cut to `room` pieces.

    In raw text, a word such as U.S. is several. Of the words `in_parts`, the first piece of each further part is marked
    too, with the word's number after those of all words.
    """
    distinct: dict[str, int] = {}
    words = np.array([distinct.setdefault(word, len(distinct)) for sentence in sentences for word in sentence])
    pieces = word_pieces(tokenizer, list(distinct), room)
    sizes = np.array([len(each) for each in pieces])
    places = ranges(offsets_of(sizes)[words], sizes[words])
    ids = np.concatenate(pieces)[places]
    word_starts = offsets_of(sizes[words])
    marks, kept = np.full(len(ids), -1), np.flatnonzero(sizes[words])
    if in_parts is not None and not isinstance(tokenizer, PythonTokenizer):
        owners = np.arange(len(words)).repeat(sizes[words])
        is_marked = _begin_parts(tokenizer.for_words, list(distinct), sizes)[places] & in_parts[owners]
        marks[is_marked] = len(words) + owners[is_marked]
    marks[word_starts[kept]] = kept
    bounds = word_starts[offsets_of(np.array([len(sentence) for sentence in sentences]))]
    return _overlapping(tokenizer, ids, marks, bounds, room, len(words))


def _begin_parts(tokenizer: Tokenizer, words: Sequence[str], sizes: Ints) -> Flags:
    """[pieces of all words]: those that would begin a word in raw text."""
    texts = [word[:_OF_A_WORD] for word in words]
    _, marks, bounds = _first_tokens(tokenizer, texts, [word_offsets(text) for text in texts])
    flags, counts = np.zeros(sizes.sum(), bool), np.minimum(sizes, np.diff(bounds))
    flags[ranges(offsets_of(sizes)[:-1], counts)] = marks[ranges(bounds[:-1], counts)] >= 0
    return flags


def word_pieces(tokenizer: Tokenizer, words: Sequence[str], most: int) -> list[Ints]:
    return [ids[:most] for (ids,) in encode_starts([words], tokenizer.for_words.as_stock, most)]


def words_in_text(tokenizer: Tokenizer, texts: Sequence[str], words: Sequence[Ints], room: int) -> EncodedTexts:
    """The same for texts that are tokenized whole. `words` has their offsets. A token stands for its first word."""
    return _overlapping(tokenizer, *_first_tokens(tokenizer, texts, words), room, sum(map(len, words)))


def _first_tokens(tokenizer: Tokenizer, texts: Sequence[str], words: Sequence[Ints]) -> tuple[Ints, Ints, Ints]:
    """The ids, their marks, and where each text's begin."""
    ids, spans, bounds = tokenizer.as_stock.encode_with_offsets(texts)
    before = offsets_of(np.array([len(text) + 1 for text in texts]))[:-1]
    starts, ends = (spans + before.repeat(np.diff(bounds))[:, None]).T
    word_starts, word_ends = (np.concatenate(words) + before.repeat([len(own) for own in words])[:, None]).T
    firsts = np.searchsorted(np.maximum.accumulate(np.maximum(ends, starts + 1)), word_starts, "right")
    touched = np.flatnonzero(np.append(starts, before[-1] + len(texts[-1]))[firsts] < word_ends)
    marks = np.full(len(ids), -1)
    tokens, owners = np.unique(firsts[touched], return_index=True)
    marks[tokens] = touched[owners]
    return ids, marks, bounds


def _overlapping(tokenizer: Tokenizer, ids: Ints, marks: Ints, bounds: Ints, room: int, outputs: int) -> EncodedTexts:
    """A text of over `room` tokens becomes windows that overlap by half. A mark is in that of the nearest middle."""
    spans = []  # where each window begins and ends, and where its own words do
    for first, end in pairwise(bounds.tolist()):
        starts = [*range(first, end - room, room // 2), max(first, end - room)]
        cuts = [first, *((a + b + room) // 2 for a, b in pairwise(starts)), end]
        spans += [(start, min(start + room, end), *cuts[n : n + 2]) for n, start in enumerate(starts)]
    table, marks_before = np.array(spans), offsets_of(marks >= 0)
    begins, ends, own_from, own_to = table[marks_before[table[:, 3]] > marks_before[table[:, 2]]].T
    lengths = ends - begins
    places = ranges(begins, lengths)
    is_own = (own_from.repeat(lengths) <= places) & (places < own_to.repeat(lengths))
    return framed(tokenizer, ids[places], lengths, np.where(is_own, marks[places], -1), outputs)


@dataclass(frozen=True)
class QuestionWindows:
    """A window has outputs for its first token, which stands for no answer, and then for its part of the context."""

    texts: EncodedTexts
    firsts: Ints  # [windows + 1]: the number of each one's first output
    owners: Ints  # [windows]: the question
    places: Ints  # [windows]: where its part of the context begins in `spans`
    spans: Ints  # [tokens of all contexts, 2]: their characters
    contexts: Ints  # [questions, 2]: where the tokens of each one's context begin and end in `spans`


def question_windows(setup: TextSetup, pairs: Sequence[Sequence[str]]) -> QuestionWindows:
    """Each question with its context. A question is cut to half of the length."""
    tokenizer, distinct = setup.tokenizer.as_stock, dict[str, int]()
    numbers = np.array([distinct.setdefault(context, len(distinct)) for _, context in pairs])
    ids, spans, bounds = tokenizer.encode_with_offsets(list(distinct))
    contexts, most = np.stack([bounds[numbers], bounds[numbers + 1]], 1), setup.max_length - special_count(tokenizer, 2)
    asked = [own for (own,) in encode_starts([[question for question, _ in pairs]], tokenizer, most)]
    rows, owners, places = [], [], []
    for owner, (question, (first, end)) in enumerate(zip(asked, contexts.tolist(), strict=True)):
        room = most - len(question := question[: most // 2])
        overlap = min(_OVERLAP, room // 2)
        for place in range(first, max(first + 1, end - overlap), room - overlap):
            rows.append([question, ids[place : min(end, place + room)]])
            owners.append(owner)
            places.append(place)
    texts, sizes = laid_out(tokenizer, setup.config, rows), np.array([len(row[1]) for row in rows])
    after = [part for part, _, _ in tokenizer.template(2)][::-1].index(1)  # special tokens after the context
    marks, firsts = np.full(len(texts.ids), -1), offsets_of(sizes + 1)
    marks[texts.offsets[:-1]] = firsts[:-1]
    marks[ranges(texts.offsets[1:] - after - sizes, sizes)] = ranges(firsts[:-1] + 1, sizes)
    texts = replace(texts, outputs=int(firsts[-1]), marks=marks, truncated=sum(len(each) > most // 2 for each in asked))
    return QuestionWindows(texts, firsts, np.array(owners), np.array(places), spans, contexts)
