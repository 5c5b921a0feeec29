# Adam, sentence pairs and 15% masks for 400 steps: the defaults of version 0.2.0. See docs/recipes.md.
# The objective is mlm+nsp if the model takes pairs, and the learning rate follows the model's width.
weight_init: neighbours
mask_rate: 0.15
global_batch_size: 32
max_steps: 400
optimizer: adam
lr_schedule: linear
warmup_proportion: 0.1
weight_decay: 0.01
beta1: 0.9
beta2: 0.98
epsilon: 1.0e-6
max_grad_norm: 1
