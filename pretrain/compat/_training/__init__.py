"""The session behind both APIs, and the translation of their settings for `pretrain.Trainer`."""
