"""Adapting an embedder to a collection that has no queries.

Contrastive learning needs large batches and tens of passes, which a transformer affords only at great cost, and with
small ones it damages a strong embedder. So the contrastive loss trains a `Lexicon`, which is cheap: one vector for each
word, added to the frozen model's vector of a text. The model then learns to give those sums by itself.
"""

from pretrain.objectives.contrastive.objective import Contrastive

OBJECTIVE = Contrastive
