"""The commands as Python functions, for notebooks and sweeps. `pretrain` itself offers their names."""
