"""Training a vocabulary: in bounded memory, and the same one every time for the same text."""

import heapq
import logging
import math
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import tokenizers
import xxhash
from tokenizers import normalizers

from pretrain.config.data import CorpusSettings
from pretrain.data.read.documents import in_batches, in_groups, read_fragments
from pretrain.data.read.find_files import BUILT_IN, File
from pretrain.data.read.formats import named_format, peek_format
from pretrain.data.tokenize import train_subwords
from pretrain.data.tokenize.loading import BERT_ROLES, word_piece
from pretrain.data.tokenize.tokenizer import JOINERS, LONGEST_WORD, Tokenizer, cutting_long_words, dropping_controls_but
from pretrain.data.tokenize.train_subwords import SPECIALS, Size, count_words, spell_out, split_words

log = logging.getLogger(__name__)

_TITLES = {"wordpiece": "WordPiece", "bpe": "byte-level BPE", "unigram": "Unigram", "characters": "single-character"}
_BERT_SIZE = 30_522
_BLOCK = 1 << 15  # characters; the text is sampled in blocks
_SAMPLE = 1280  # blocks that the vocabulary is trained on
_SCAN = 1 << 16  # blocks that the sample is drawn from


def type_to_train(files: Sequence[File], settings: CorpusSettings) -> str:
    if settings.tokenizer_type:
        return settings.tokenizer_type
    paths = (Path(file.path) for file in files if file.size)
    if files[0].path != BUILT_IN and all(
        (named_format(path, settings.data_format) or peek_format(path, settings)) == "fasta" for path in paths
    ):
        return "characters"
    return "bpe" if settings.keep_whitespace else "wordpiece"


def train_tokenizer(files: Sequence[File], settings: CorpusSettings) -> Tokenizer:
    kind, asked = type_to_train(files, settings), settings.vocab_size
    log.info("Training a %s vocabulary", _TITLES[kind])
    sample = sample_text(files, settings)
    is_large, least_count = len(sample) == _SAMPLE, 1 if asked else 2
    if composes := not settings.keep_whitespace and any(map(_has_two_forms, sample)):
        for number, block in enumerate(sample):
            sample[number] = unicodedata.normalize("NFC", block)

    def size(words: int, letters: int) -> int:
        if asked or is_large:
            return asked or _BERT_SIZE
        # Few enough tokens that each is seen often enough to be learned.
        return min(_BERT_SIZE, 64 * math.ceil(max(10 * math.sqrt(words), 1.5 * letters, 1) / 64))

    steps: list[normalizers.Normalizer] = []
    if kind == "characters":
        backend = train_subwords.train_characters(sample, asked or _BERT_SIZE)
    elif kind == "bpe":
        backend = train_subwords.train_bpe(sample, size, least_count)
    elif kind == "unigram":
        backend = train_subwords.train_unigram(sample, size, settings.keep_whitespace)
    else:
        steps = _cleaning(sample, settings.cased)
        backend = _train_word_piece(sample, size, least_count, steps)
    if steps := [normalizers.NFC()] * composes + steps:
        backend.normalizer = normalizers.Sequence(steps) if len(steps) > 1 else steps[0]
    tokenizer = Tokenizer(backend, BERT_ROLES)
    if asked and tokenizer.vocab_size < asked:
        log.warning("The text yields only %d tokens, fewer than --vocab-size %d", tokenizer.vocab_size, asked)
    return tokenizer


def _has_two_forms(text: str) -> bool:
    """Whether Unicode can spell some of it in another way, such as "é" as a letter and an accent."""
    return not text.isascii() and (
        not all(unicodedata.is_normalized(form, text) for form in ("NFC", "NFD"))
        or any(map(unicodedata.combining, set(text)))
    )


def _cleaning(sample: list[str], cased: bool) -> list[normalizers.Normalizer]:
    """BERT's, except that joiners stay if the text has any.

    Accents stay too: stripping them also strips the vowels of Hindi and Thai and the voicing marks of Japanese.
    """
    joiners = "".join(each for each in JOINERS if any(each in block for block in sample))
    bert = normalizers.BertNormalizer(clean_text=not joiners, lowercase=not cased, strip_accents=False)
    return [dropping_controls_but(joiners), bert] if joiners else [bert]


def _train_word_piece(
    sample: list[str], size_for: Size, least_count: int, cleaning: list[normalizers.Normalizer]
) -> tokenizers.Tokenizer:
    splitter = word_piece(SPECIALS, False, False)
    splitter.normalizer = normalizers.Sequence(cleaning)
    words = count_words(sample, lambda text: split_words(splitter, text))
    long = {word: words.pop(word) for word in list(words) if len(word) > LONGEST_WORD}
    # In a script without spaces, such as Thai, these are phrases. In ASCII they are hashes or sequences.
    if has_phrases := not all(map(str.isascii, long)):
        for word, count in long.items():
            for start in range(0, len(word), LONGEST_WORD):
                words[word[start : start + LONGEST_WORD]] += count
    letters = _letters(words)
    size = size_for(words.total(), len(letters))
    alphabet = set(letters[: size - len(SPECIALS)])

    # The trainer breaks ties by id, and numbers letters in hash order unless it is given them first.
    trainer = tokenizers.trainers.WordPieceTrainer(
        vocab_size=size,
        min_frequency=least_count,
        special_tokens=SPECIALS + sorted(alphabet),
        show_progress=False,
    )
    learner = tokenizers.Tokenizer(tokenizers.models.WordPiece())
    learner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    spelled = (
        each for each in words.items() if each[0][0] in alphabet and all(f"##{c}" in alphabet for c in each[0][1:])
    )
    learner.train_from_iterator(spell_out(spelled), trainer)
    vocabulary = learner.get_vocab()
    backend = word_piece(sorted(vocabulary, key=vocabulary.__getitem__), False, False)
    if has_phrases:
        backend.pre_tokenizer = cutting_long_words()
    return backend


def sample_text(files: Sequence[File], settings: CorpusSettings) -> list[str]:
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
