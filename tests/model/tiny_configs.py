"""A tiny configuration of each masked language model of stock `transformers`."""

SHAPE = {
    "vocab_size": 120,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 48,
    "max_position_embeddings": 66,
    "pad_token_id": 1,
}
_DEBERTA_V3 = {
    "relative_attention": True,
    "position_buckets": 16,
    "norm_rel_ebd": "layer_norm",
    "share_att_key": True,
    "pos_att_type": ["p2c", "c2p"],
    "position_biased_input": False,
    "pooler_hidden_size": 32,
}
_NO_SPECIALS = {"bos_token_id": None, "eos_token_id": None}
# Each case's name begins with its model_type.
CHANGES = {
    "albert": {"embedding_size": 16},
    "bert relu": {"hidden_act": "relu"},
    "bert untied": {"tie_word_embeddings": False},
    "big_bird": {"attention_type": "original_full", "sep_token_id": 2},
    "convbert": {"embedding_size": 32, "num_attention_heads": 4},
    "deberta": {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "pooler_hidden_size": 32},
    "deberta-v2 v3": _DEBERTA_V3,
    "deberta-v2 conv": _DEBERTA_V3 | {"conv_kernel_size": 3, "legacy": False},
    "electra": {"embedding_size": 16},
    "electra wide": {"embedding_size": 32},
    "esm": {"position_embedding_type": "rotary", "token_dropout": True, "mask_token_id": 4},
    "esmc": {"mask_token_id": 4, "head_dim": 16, "num_key_value_heads": 2},
    "eurobert": {"num_key_value_heads": 2, "head_dim": 16, "mask_token_id": 4, **_NO_SPECIALS},
    "flaubert": {"pad_index": 1},
    "funnel": {"block_sizes": [1, 1], "num_decoder_layers": 1, "d_head": 16, "d_inner": 48},
    "luke": {"entity_vocab_size": 10, "entity_emb_size": 16},
    "longformer": {"attention_window": 8},
    "mobilebert": {"embedding_size": 16, "intra_bottleneck_size": 16, "num_feedforward_networks": 2},
    "modernbert": {"local_attention": 8, "cls_token_id": 2, "sep_token_id": 3, **_NO_SPECIALS},
    "modernbert biased": {"mlp_bias": True, "local_attention": 8, "cls_token_id": 2, "sep_token_id": 3, **_NO_SPECIALS},
    "neomme": {"num_key_value_heads": 2, "head_dim": 16, "embedding_rank": 16},
    "rembert": {"input_embedding_size": 16, "output_embedding_size": 24},
    "roc_bert": {"pronunciation_vocab_size": 9, "shape_vocab_size": 9},
    "squeezebert": {"embedding_size": 32},
    "ultrabert": {"num_key_value_heads": 2, "head_dim": 16, **_NO_SPECIALS},
    "xlm": {"pad_index": 1},
    "xmod": {"default_language": "en_XX"},
}


def tiny_config(case):
    return SHAPE | {"model_type": case.split()[0]} | CHANGES.get(case, {})
