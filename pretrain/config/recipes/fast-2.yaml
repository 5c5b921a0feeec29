# `fast`, with masks that thin out and, on a CPU, a sampled softmax: see docs/recipes.md.
# The model, the batch and the length are yours to choose, and the learning rate follows the model's width.
weight_init: corpus
objective: mlm
mask_rate: 0.4
final_mask_rate: 0.15
eval_mask_rate: 0.15
sampled_softmax: 512
dropout: 0
optimizer: muon
lr_schedule: linear
warmup_proportion: 0.02
weight_decay: 0.01
beta1: 0.8
beta2: 0.995
epsilon: 1.0e-5
max_grad_norm: 1
