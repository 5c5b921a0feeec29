"""Stand-ins for published models, made by stock `transformers` and `tokenizers`, and stock's way of scoring."""

import functools
import json
import re
import string
from collections import Counter
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.helpers import SMALL_MODEL, cli, padded

FAMILIES = ["bert", "roberta", "xlm-roberta"]
TEXT = "\n\n".join(topics[name] for name in sorted(topics)[:12])
TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"
BASES = ["google-bert/bert-base-uncased", "FacebookAI/roberta-base", "FacebookAI/xlm-roberta-base"]


@functools.cache
def stock_tokenizer(family):
    """Of the kind that the family uses. Only the BPE trainer gives the same vocabulary every time."""
    counts = Counter(re.findall("[a-z]{2,}", TEXT.lower()))
    words, letters = [word for word, _ in counts.most_common(250)], string.printable.strip()
    if family == "bert":
        specials = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]"]
        vocabulary = [*specials, *letters, *(f"##{letter}" for letter in letters), *words]
        backend = tokenizers.Tokenizer(models.WordPiece({w: id for id, w in enumerate(vocabulary)}, unk_token="[UNK]"))
        backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
        backend.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
        backend.decoder = decoders.WordPiece()
    else:
        specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
        if family == "roberta":
            backend = tokenizers.Tokenizer(models.BPE())
            backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
            backend.decoder = decoders.ByteLevel()
            options = {"special_tokens": specials, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
            backend.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=450, show_progress=False, **options))
        else:
            pieces = [*specials, "▁", *letters, *(f"▁{each}" for each in [*letters, *words])]
            backend = tokenizers.Tokenizer(models.Unigram([(piece, -5.0) for piece in pieces], unk_id=3))
            steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
            backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.Metaspace()
        backend.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
    roles = dict(zip(["cls_token", "pad_token", "sep_token", "unk_token", "mask_token"], specials, strict=True))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def publish(folder, family="bert", kind="AutoModelForMaskedLM", **options):
    """A folder with a small random model, whose weights are large enough for mistakes to show."""
    tokenizer = stock_tokenizer(family)
    shape = SMALL_MODEL | {"vocab_size": len(tokenizer), "max_position_embeddings": 66, "initializer_range": 0.2}
    shape |= {"type_vocab_size": 2 if family == "bert" else 1, "pad_token_id": 1}
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(family, **shape | options))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def printed(capsys, *arguments):
    """The JSON object that a command prints, which must be all that it prints."""
    capsys.readouterr()
    assert cli(*arguments) == 0
    return json.loads(capsys.readouterr().out)


@torch.no_grad()
def stock_scores(name, batches):
    """Mean loss and accuracy over the batches' masks."""
    model = transformers.AutoModelForMaskedLM.from_pretrained(name)
    loss = right = count = 0
    for batch in batches:
        inputs = padded(batch, model.config.pad_token_id)
        outputs, masked = model(**inputs), inputs["labels"] != -100
        loss += outputs.loss.item() * masked.sum().item()
        right += (outputs.logits[masked].argmax(1) == inputs["labels"][masked]).sum().item()
        count += masked.sum().item()
    return loss / count, right / count
