"""Training byte-level BPE, Unigram and single characters from a sample of text. Each is repeatable in any process."""

import io
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, takewhile
from pathlib import Path

import tokenizers
import xxhash
from tokenizers import decoders, models, pre_tokenizers

from pretrain.data.tokenize.loading import BERT_ROLES, byte_level
from pretrain.errors import UserError

SPECIALS = list(BERT_ROLES.values())
Size = Callable[[int, int], int]  # the vocabulary's size, from the numbers of words and of letters in the text

_BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
_BEFORE_SPACE = re.compile(r"(?<=\S)(?= )")
_LONGEST = 256  # characters of a word; a protein or a line of Chinese is learned from in parts
_MOST_TEXT = 1 << 24  # characters in all distinct words, which bounds the trainers' memory


def train_characters(blocks: list[str], size: int) -> tokenizers.Tokenizer:
    counts: Counter[str] = Counter()
    for block in blocks:
        counts.update(block)
    tokens = SPECIALS + sorted(_most_common(counts)[: size - len(SPECIALS)])
    model = models.BPE({token: id for id, token in enumerate(tokens)}, [], unk_token=BERT_ROLES["unk_token"])
    backend = tokenizers.Tokenizer(model)
    backend.decoder = decoders.Fuse()
    return backend


def train_bpe(blocks: list[str], size: Size, least_count: int) -> tokenizers.Tokenizer:
    words = _bounded_counts(blocks, byte_level(models.BPE()))
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=_with_room_for_bytes(size(words.total(), len(_BYTES))),
        min_frequency=least_count,
        special_tokens=SPECIALS,
        initial_alphabet=_BYTES,
        show_progress=False,
    )
    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    learner.train_from_iterator(spell_out(words.items()), trainer)
    return _mask_takes_its_space(byte_level(learner.model))


def train_unigram(blocks: list[str], size: Size, keep_whitespace: bool) -> tokenizers.Tokenizer:
    """XLM-R's pipeline has no token for a line break, so text that is kept exactly is taken as bytes instead."""

    def pipeline(model: models.Model) -> tokenizers.Tokenizer:
        if keep_whitespace:
            return byte_level(model)
        backend = tokenizers.Tokenizer(model)
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
        backend.decoder = decoders.Metaspace()
        return backend

    words, counts = _bounded_counts(blocks, pipeline(models.Unigram())), Counter[str]()
    for word, count in words.items():
        for letter in word:
            counts[letter] += count
    total = size(words.total(), len(_BYTES if keep_whitespace else counts))
    room = (_with_room_for_bytes(total) if keep_whitespace else total) - len(SPECIALS)
    letters = _BYTES if keep_whitespace else _most_common(counts)[:room]
    alphabet = set(letters)
    known = {word: count for word, count in words.items() if alphabet.issuperset(word)}
    scores = _sentence_piece(known, room, by_script=not keep_whitespace) if known else {}
    longer = [piece for piece in scores if len(piece) > 1 and piece not in SPECIALS][: room - len(letters)]
    lowest = min(scores.values(), default=-10.0)
    pieces = sorted(
        ((piece, round(scores.get(piece, lowest), 4)) for piece in letters + longer),
        key=lambda each: (-each[1], each[0]),
    )
    model = models.Unigram([(name, 0.0) for name in SPECIALS] + pieces, SPECIALS.index(BERT_ROLES["unk_token"]))
    return _mask_takes_its_space(pipeline(model))


def split_words(pipeline: tokenizers.Tokenizer, text: str) -> list[str]:
    """The words that the pipeline's model is given, one at a time."""
    text = pipeline.normalizer.normalize_str(text) if pipeline.normalizer else text
    return [word for word, _ in pipeline.pre_tokenizer.pre_tokenize_str(text)]


def count_words(
    blocks: list[str], split: Callable[[str], Iterable[str]], cut: Callable[[str], list[str]] = str.split
) -> Counter[str]:
    """`split` is slow, so it gets each distinct result of `cut` once. Empties `blocks`, to free their memory early."""
    raw: Counter[str] = Counter()
    while blocks:
        raw.update(cut(blocks.pop()))
    words: Counter[str] = Counter()
    for text, count in raw.items():
        for word in split(text):
            words[word] += count
    return words


def spell_out(words: Iterable[tuple[str, int]]) -> Iterator[str]:
    """The trainers of `tokenizers` take text, not counts."""
    for word, count in words:
        for done in range(0, count, 256):
            yield f"{word} " * min(256, count - done)


def _sentence_piece(words: dict[str, int], size: int, by_script: bool) -> dict[str, float]:
    """Pieces and their scores, the likeliest first. The Unigram trainer of `tokenizers` differs from run to run."""
    import sentencepiece

    model = io.BytesIO()
    with tempfile.TemporaryDirectory() as folder:
        # It seeds pieces from what occurs twice in its input, whatever the counts, so a repeated word has two rows.
        rows = (
            (word, part) for word, count in sorted(words.items()) for part in (count // 2, count - count // 2) if part
        )
        (table := Path(folder, "words.tsv")).write_text("".join(f"{word}\t{part}\n" for word, part in rows), "utf-8")
        sentencepiece.SentencePieceTrainer.train(
            input=[str(table)],
            input_format="tsv",
            model_writer=model,
            vocab_size=size + 1,  # with its own unknown token
            hard_vocab_limit=False,
            character_coverage=1.0,
            normalization_rule_name="identity",
            add_dummy_prefix=False,
            remove_extra_whitespaces=False,
            split_by_unicode_script=by_script,
            bos_id=-1,
            eos_id=-1,
            num_threads=1,  # the order of its sums depends on their number
            minloglevel=2,
        )
    trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return {trained.id_to_piece(id): trained.get_score(id) for id in range(1, len(trained))}


def _bounded_counts(blocks: list[str], pipeline: tokenizers.Tokenizer) -> Counter[str]:
    def split(text: str) -> Iterator[str]:
        for word in split_words(pipeline, text):
            yield from (word[start : start + _LONGEST] for start in range(0, len(word), _LONGEST))

    words = count_words(blocks, split, _BEFORE_SPACE.split)
    if sum(map(len, words)) <= _MOST_TEXT:
        return words
    ranked = sorted(words, key=lambda word: (-words[word], xxhash.xxh3_64_intdigest(word.encode())))
    fitting = takewhile(lambda size: size <= _MOST_TEXT, accumulate(map(len, ranked)))
    return Counter({word: words[word] for word, _ in zip(ranked, fitting, strict=False)})


def _most_common(counts: Counter[str]) -> list[str]:
    return sorted(counts, key=lambda letter: (-counts[letter], letter))


def _with_room_for_bytes(size: int) -> int:
    if size < (least := len(_BYTES) + len(SPECIALS)):
        raise UserError(f"--vocab-size {size} is too small: every byte is a token, so it must be at least {least}")
    return size


def _mask_takes_its_space(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A word's token holds the space before it, so the mask in "a [MASK]" must stand for that space too."""
    backend.add_special_tokens([tokenizers.AddedToken(BERT_ROLES["mask_token"], lstrip=True, special=True)])
    return backend
