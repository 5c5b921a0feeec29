"""The losses that ONNX Runtime's own tests published for gradient clipping, measured there on a V100."""

import re
from collections import Counter

import pytest
import torch

from pretrain.compat import optim
from tests.compat.programs import LanguageModel, experimental, next_word_loss, seed_all, window
from tests.helpers import shared

# (optimizer, seed) -> twelve losses at max_norm_clip 1.0, and twelve at 0.1
PUBLISHED = {
    ("Adam", 0): (
        [10.537, 9.951, 9.495, 9.067, 8.735, 8.448, 8.179, 7.904, 7.655, 7.410, 7.136, 6.932],
        [10.537, 9.952, 9.497, 9.069, 8.738, 8.451, 8.184, 7.909, 7.661, 7.416, 7.143, 6.939],
    ),
    ("Adam", 42): (
        [10.646, 10.033, 9.523, 9.108, 8.766, 8.497, 8.199, 7.958, 7.660, 7.460, 7.171, 6.914],
        [10.646, 10.034, 9.524, 9.111, 8.769, 8.501, 8.204, 7.964, 7.666, 7.467, 7.178, 6.922],
    ),
    ("Lamb", 0): (
        [10.537, 10.410, 10.355, 10.253, 10.214, 10.113, 10.066, 9.978, 9.925, 9.859, 9.796, 9.795],
        [10.537, 10.371, 10.276, 10.137, 10.063, 9.931, 9.855, 9.739, 9.661, 9.570, 9.483, 9.458],
    ),
    ("Lamb", 42): (
        [10.646, 10.512, 10.439, 10.356, 10.292, 10.232, 10.168, 10.074, 9.991, 9.932, 9.892, 9.789],
        [10.646, 10.473, 10.359, 10.239, 10.142, 10.049, 9.954, 9.832, 9.723, 9.640, 9.572, 9.448],
    ),
}
GAPS = {"Adam": (0.005, 0.011), "Lamb": (-0.40, -0.30)}  # of the last loss: clip 0.1 minus clip 1.0


@pytest.fixture(scope="module")
def columns():
    """WikiText-2 in lower-case words and marks, numbered by frequency and cut into 20 columns."""
    text = "".join(shared(f"data/wikitext-2/{name}.txt").read_text("utf-8") for name in ("valid", "test"))
    words = re.findall(r"['.,()!?]|[^\s'.,()!?;:]+", text.lower().replace('"', ""))
    by_frequency = sorted(sorted(counts := Counter(words)), key=counts.get, reverse=True)
    ids = {word: number for number, word in enumerate(dict.fromkeys(["<unk>", "<pad>", *by_frequency]))}  # as torchtext
    return torch.tensor([ids[word] for word in words[: len(words) // 20 * 20]]).view(20, -1).T.contiguous()


@pytest.mark.long
@pytest.mark.parametrize("seed", [0, 42])
@pytest.mark.parametrize("optimizer", ["Adam", "Lamb"])
def test_clipping_tables(columns, optimizer, seed):
    # Dropout draws other masks here, and the published run read the training split: hence the tolerances.
    runs = []
    for clip, published in zip((1.0, 0.1), PUBLISHED[optimizer, seed], strict=True):
        seed_all(seed)
        model = LanguageModel(28785, 200)
        config = getattr(optim, f"{optimizer}Config")(lr=0.001, max_norm_clip=clip)
        trainer = experimental(model, model.description, config, next_word_loss)
        runs.append([trainer.train_step(*window(columns, step))[0].item() for step in range(12)])
        print(f"clip {clip}: off by at most {max(abs(a - b) for a, b in zip(runs[-1], published, strict=True)):.3f}")
        assert runs[-1] == pytest.approx(published, abs=0.15)
    print(f"gap {runs[1][-1] - runs[0][-1]:+.4f}")
    assert GAPS[optimizer][0] <= runs[1][-1] - runs[0][-1] <= GAPS[optimizer][1]
