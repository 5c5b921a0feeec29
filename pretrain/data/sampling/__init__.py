"""From a corpus to micro-batches: the held-out split, packing, order, sentence pairs and masking."""
