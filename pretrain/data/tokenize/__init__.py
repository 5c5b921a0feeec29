"""Tokenizers: loading, training, extending and running them."""
