# BERT (Devlin et al., 2018): the last 10% of its steps, at length 512.
init_from: ???
weight_init: bert
objective: mlm+nsp
mask_rate: 0.15
short_sequence_share: 0.1
dropout: 0.1
max_seq_length: 512
global_batch_size: 256
max_steps: 100000
optimizer: adam
bias_correction: false
learning_rate: 1.0e-5  # where one decay over the million steps stands at step 900,000
lr_schedule: linear
warmup_steps: 1000  # not published: Adam's moments start again from zero here
weight_decay: 0.01
beta1: 0.9
beta2: 0.999
epsilon: 1.0e-6
max_grad_norm: 1.0
