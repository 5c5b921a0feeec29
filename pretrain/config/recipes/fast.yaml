# A new model from corpus statistics, with Muon and 30% masks: see docs/recipes.md.
# The model, the batch and the steps are yours to choose, and the learning rate follows the model's width.
weight_init: corpus
objective: mlm
mask_rate: 0.3
eval_mask_rate: 0.15
dropout: 0
optimizer: muon
lr_schedule: linear
warmup_proportion: 0.02
weight_decay: 0.01
beta1: 0.8
beta2: 0.995
epsilon: 1.0e-5
max_grad_norm: 1
