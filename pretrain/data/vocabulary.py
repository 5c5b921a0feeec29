"""Training a WordPiece vocabulary: in bounded memory, and the same one every time for the same text."""

import heapq
import logging
import math
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import tokenizers
import xxhash

from pretrain.config.data import CorpusSettings
from pretrain.data.documents import in_batches, in_groups, read_fragments
from pretrain.data.sources import File
from pretrain.data.tokenizer import Tokenizer
from pretrain.data.tokenizer_files import BERT_ROLES, word_piece

log = logging.getLogger(__name__)

_BERT_SIZE = 30_522
_BLOCK = 1 << 15  # characters; the text is sampled in blocks
_SAMPLE = 1280  # blocks that the vocabulary is trained on
_SCAN = 1 << 16  # blocks that the sample is drawn from
_LONGEST_WORD = 100  # WordPiece calls a longer word unknown


def train_tokenizer(files: Sequence[File], settings: CorpusSettings) -> Tokenizer:
    # Accents stay: stripping them also strips the vowels of Hindi and Thai and the voicing marks of Japanese.
    pipeline = partial(word_piece, lowercase=not settings.cased, strip_accents=False)
    specials = list(BERT_ROLES.values())
    sample = _sample(files, settings)
    is_large = len(sample) == _SAMPLE
    words = _count_words(sample, pipeline(specials))
    letters = _letters(words)
    size = settings.vocab_size or _BERT_SIZE
    if not settings.vocab_size and not is_large:
        # Few enough tokens that each is seen often enough to be learned.
        size = min(size, 64 * math.ceil(max(10 * math.sqrt(words.total()), 1.5 * len(letters)) / 64))
    alphabet = set(letters[: size - len(specials)])

    # The trainer breaks ties by id, and numbers letters in hash order unless it is given them first.
    trainer = tokenizers.trainers.WordPieceTrainer(
        vocab_size=size,
        min_frequency=1 if settings.vocab_size else 2,
        special_tokens=specials + sorted(alphabet),
        show_progress=False,
    )
    learner = tokenizers.Tokenizer(tokenizers.models.WordPiece())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    learner.train_from_iterator(_spell_out(words, alphabet), trainer)
    vocabulary = learner.get_vocab()
    if settings.vocab_size and len(vocabulary) < size:
        log.warning("The text yields only %d tokens, fewer than --vocab-size %d", len(vocabulary), size)
    return Tokenizer(pipeline(sorted(vocabulary, key=vocabulary.__getitem__)), BERT_ROLES)


def _sample(files: Sequence[File], settings: CorpusSettings) -> list[str]:
    """Blocks drawn evenly from all the text or, past 2 GB, from the start of files spread over the whole list."""
    groups = [list(files)]
    if sum(file.size for file in files) > _SCAN * _BLOCK:
        groups = in_groups(files, _SCAN * _BLOCK // 256)
        groups = groups[:: math.ceil(len(groups) / 256)]
    blocks = (
        "".join(text + " " * ends for text, ends in batch)
        for group in groups
        for batch in islice(
            in_batches(filter(lambda each: each[0], read_fragments(group, settings)), _BLOCK), _SCAN // len(groups)
        )
    )
    numbered = ((xxhash.xxh3_64_intdigest(b"%d" % number), block) for number, block in enumerate(blocks))
    return [block for _, block in heapq.nsmallest(_SAMPLE, numbered)]


def _count_words(blocks: list[str], pipeline: tokenizers.Tokenizer) -> Counter[str]:
    """Words as the finished tokenizer will see them. Empties `blocks`, to free their memory early."""
    raw: Counter[str] = Counter()
    while blocks:
        raw.update(blocks.pop().split())
    words: Counter[str] = Counter()
    for text, count in raw.items():
        for word, _ in pipeline.pre_tokenizer.pre_tokenize_str(pipeline.normalizer.normalize_str(text)):
            if len(word) <= _LONGEST_WORD:
                words[word] += count
    return words


def _letters(words: Counter[str]) -> list[str]:
    """Letters and their ## forms, most needed first. ASCII is always there, for text met after training."""
    counts = Counter(dict.fromkeys(string.ascii_lowercase + string.digits + string.punctuation, 0))
    counts.update({f"##{letter}": 0 for letter in string.ascii_lowercase + string.digits})
    for word, count in words.items():
        counts[word[0]] += count
        for letter in word[1:]:
            counts[letter] += count  # the trainer adds the plain form of every letter it meets
            counts[f"##{letter}"] += count
    return sorted(counts, key=lambda letter: (-counts[letter], len(letter), letter))


def _spell_out(words: Counter[str], alphabet: set[str]) -> Iterator[str]:
    """The trainer takes text, not counts."""
    for word, count in words.items():
        if word[0] in alphabet and all(f"##{letter}" in alphabet for letter in word[1:]):
            for done in range(0, count, 256):
                yield f"{word} " * min(256, count - done)
