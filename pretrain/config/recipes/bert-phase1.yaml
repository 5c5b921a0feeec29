# BERT (Devlin et al., 2018): the 90% of its million steps that are at length 128. Add --model large for BERT-large.
model: base
weight_init: bert
objective: mlm+nsp
mask_rate: 0.15
short_sequence_share: 0.1
dropout: 0.1
max_seq_length: 128
global_batch_size: 256
max_steps: 900000
optimizer: adam
bias_correction: false
learning_rate: 1.0e-4
lr_schedule: linear
final_lr_ratio: 0.1  # where one decay over the million steps stands at step 900,000
warmup_steps: 10000
weight_decay: 0.01
beta1: 0.9
beta2: 0.999
epsilon: 1.0e-6
max_grad_norm: 1.0
