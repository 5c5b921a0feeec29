# BERT (Devlin et al., 2018). Add --model large for BERT-large. One schedule spans both phases.
model: base
weight_init: bert
objective: mlm+nsp
mask_rate: 0.15
short_sequence_share: 0.1
dropout: 0.1
global_batch_size: 256
optimizer: adam
bias_correction: false
learning_rate: 1.0e-4
lr_schedule: linear
warmup_steps: 10000
weight_decay: 0.01
beta1: 0.9
beta2: 0.999
epsilon: 1.0e-6
max_grad_norm: 1.0
phases:
  - max_steps: 900000
    max_seq_length: 128
  - max_steps: 100000
    max_seq_length: 512
