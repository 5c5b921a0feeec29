"""Replaced-token detection, as in ELECTRA: a small generator fills the masks, and the model says of every token
whether it was replaced.

The word tables are shared as in DeBERTa-v3: the model's is the generator's plus a difference, and the model's gradient
moves only the difference. Here the model's table holds that sum, except during an update. So the model is complete
whenever it is run or saved, and no family needs to know of the sharing.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pretrain.data import Batch
from pretrain.data.arrays import draw, ranges
from pretrain.data.sampling.hdf5_shards import ShardSamples
from pretrain.data.sampling.masking import Drawn
from pretrain.errors import UserError
from pretrain.model import Inputs, choose_ops
from pretrain.model.detection_head import add_detection_head
from pretrain.model.encoder import DETECTION_HEAD, WORD_HEAD
from pretrain.model.families.bert.model import Bert
from pretrain.model.flops import necessary_flops
from pretrain.model.io.huggingface import load_detection_head
from pretrain.model.ops.reference import Loss
from pretrain.objectives.generator import generator_config, start_generator
from pretrain.objectives.objective import Objective, Setup
from pretrain.objectives.vocabulary import NOISE_BITS, Decoder, parts, sample
from pretrain.units import counted

WEIGHT = 50.0  # of the model's loss beside the generator's, as in both papers
_STREAM = 16  # among the random streams of a sample


class ReplacedTokens(Objective):
    # The health rules follow the generator's loss, since the model's task gets harder as the generator learns.
    loss_names = ("generator_loss", "rtd_loss")
    heads = (DETECTION_HEAD,)
    legend = "The generator's words in held-out text, as [word] or [word ≠ truth], and how sure the model is of a swap"

    def prepare(self, setup: Setup) -> list[Tensor]:
        model, data = self.model, setup.data
        sources = [*data.sources, *(source for each in data.eval_sets.values() for source in each.sources)]
        if any(isinstance(source, ShardSamples) for source in sources):
            raise UserError("--objective rtd needs text or a prepared folder, and not HDF5 shards, which are masked")
        config = generator_config(model, setup.settings.generator_width)
        self.generator = Bert(config).to(self.device)
        self.generator_ops = choose_ops(config, self.device, self.ops.dtype, setup.group, compile=setup.compile)
        self.generator.activation_checkpointing = model.activation_checkpointing
        self.others.append((self.generator, self.generator_ops))
        model.drop_head(WORD_HEAD)
        model.attach("generator", self.generator)
        self.head = add_detection_head(model)
        if setup.is_resumed:
            return []

        def start() -> tuple[bool, bool]:
            self.head.start(model.config.initializer_range, setup.sampling.mask_rate, setup.sampling.seed)
            has_head = setup.origin is not None and not setup.start.resize and load_detection_head(model, setup.origin)
            return start_generator(self.generator, model, setup), has_head

        has_generator, has_head = setup.group.on_root(start)
        # The generator's word table is left out: it is shared, so fitting it would change the model's.
        generator = [each for each in self.generator.parameters() if each is not self.generator.word_table]
        return [*([] if has_generator else generator), *([] if has_head else self.head.parameters())]

    def corrupt(self, drawn: Drawn) -> Batch:
        bits = draw(np.repeat(draw(drawn.keys, _STREAM), drawn.sizes), ranges(0, drawn.sizes))
        return replace(super().corrupt(drawn), noise=(bits >> np.uint64(64 - NOISE_BITS)).astype(np.int64))

    def counts(self, batch: Batch) -> Sequence[int]:
        return len(batch.labels), batch.tokens

    def losses(self, inputs: Inputs, scales: Sequence[float] | Tensor) -> Sequence[Loss | None]:
        words, filled = None, inputs.labels
        if len(inputs.labels):
            features = self._features(inputs)
            words = self.generator_ops.word_loss(features, *self.generator.decoder, inputs.labels, scales[0])
            filled = torch.cat([drawn for _, _, drawn in self._draw(features, inputs)])
        logits, replaced = self._detect(inputs, filled)
        total = F.binary_cross_entropy_with_logits(logits, replaced, (inputs.noise >= 0).float(), reduction="sum")
        return words, Loss.of(total, WEIGHT * scales[1])

    def evaluation_sums(self, inputs: Inputs) -> dict[str, tuple[float, int]]:
        loss, right, filled, targets = 0.0, 0.0, inputs.labels.clone(), len(inputs.labels)
        for part, logits, drawn in self._draw(self._features(inputs), inputs) if targets else ():
            loss += F.cross_entropy(logits, inputs.labels[part], reduction="sum").item()
            right += (logits.argmax(1) == inputs.labels[part]).sum().item()
            filled[part] = drawn
        logits, replaced = self._detect(inputs, filled)
        detection, flagged = F.binary_cross_entropy_with_logits(logits, replaced, reduction="sum").item(), logits > 0
        return {
            "generator_loss": (loss, targets),
            "generator_accuracy": (right, targets),
            "rtd_loss": (detection, len(logits)),
            "replaced_share": (replaced.sum().item(), len(logits)),
            "rtd_f1": (2 * replaced[flagged].sum().item(), int(flagged.sum() + replaced.sum())),
        }

    def derived(self, scores: dict[str, float]) -> dict[str, float]:
        """The baseline is the loss of a model that knows only how many tokens are replaced."""
        share = scores.get("eval_replaced_share", math.nan)
        return {"eval_rtd_baseline": -sum(each * math.log(each) for each in (share, 1 - share) if each)}

    def guesses(self, inputs: Inputs, words: int) -> list[tuple[int, str]]:
        filled = torch.cat([drawn for _, _, drawn in self._draw(self._features(inputs), inputs)])
        chances = self._detect(inputs, filled)[0][inputs.targets].sigmoid()
        return [(word, f" {chance:.0%}") for word, chance in zip(filled.tolist(), chances.tolist(), strict=True)]

    def charts(self) -> dict[str, str]:
        return {
            "rtd_loss": "Held-out detection loss",
            "rtd_baseline": "Detection loss of a blind guess",
            "rtd_f1": "F1 of detection",
            "generator_accuracy": "The generator's held-out accuracy",
        }

    def describe(self) -> str:
        config = self.generator.config
        return (
            f"a generator of {counted(config.num_hidden_layers, 'layer')} x {config.hidden_size}. "
            "The losses and accuracy on words are its own, and rtd_loss is the model's"
        )

    def flops(self, batch: Batch) -> float:
        # The detection head costs what a masked-word head with one word does at every token.
        every_token = replace(batch, targets=np.arange(batch.tokens), labels=batch.input_ids)
        detection = necessary_flops(self.model.config.model_copy(update={"vocab_size": 1}), every_token)
        return detection + necessary_flops(self.generator.config, batch)

    @contextmanager
    def updating(self) -> Iterator[None]:
        table, shared = self.model.word_table, self.generator.word_table
        if shared.requires_grad:
            table.sub_(shared)
        yield
        if shared.requires_grad:
            table.add_(shared)

    def _features(self, inputs: Inputs) -> Tensor:
        """The generator's features at the targets, [targets, width of the word table]."""
        return self.generator.word_features(self.generator(inputs, self.generator_ops), inputs, self.generator_ops)

    def _draw(self, features: Tensor, inputs: Inputs) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some of the targets at a time, with their logits and the words that are drawn from those."""
        decoder, words = Decoder(*self.generator.decoder, self.generator_ops), self.generator.config.vocab_size
        noise = inputs.noise.index_select(0, inputs.targets)
        for part in parts(len(features), words, self.generator_ops):
            logits = decoder(features[part])
            # Only overflowed logits need the clamp.
            yield part, logits, sample(logits, noise[part]).clamp(max=words - 1)

    def _detect(self, inputs: Inputs, filled: Tensor) -> tuple[Tensor, Tensor]:
        """With `filled` at the targets: each token's logit, and 1 where it is not the text's own."""
        targets, ids = inputs.targets, inputs.input_ids
        replaced = torch.zeros_like(ids).index_copy(0, targets, (filled != inputs.labels).long())
        tokens = replace(inputs, input_ids=ids.index_copy(0, targets, filled), read=None)
        return self.head(self.model(tokens, self.ops), self.ops), replaced.float()


OBJECTIVE = ReplacedTokens
