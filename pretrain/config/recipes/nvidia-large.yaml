# NVIDIA's BERT-large with LAMB (DeepLearningExamples).
model: large
weight_init: bert
objective: mlm+nsp
mask_rate: 0.15
short_sequence_share: 0.1
dropout: 0.1
precision: fp16
optimizer: apex-lamb
bias_correction: true
lr_schedule: polynomial-from-start
lr_power: 0.5
weight_decay: 0.01
beta1: 0.9
beta2: 0.999
epsilon: 1.0e-6
max_grad_norm: 1.0
phases:
  - max_steps: 7038
    max_seq_length: 128
    global_batch_size: 65536
    learning_rate: 6.0e-3
    warmup_proportion: 0.2843
  - max_steps: 1563
    max_seq_length: 512
    global_batch_size: 32768
    learning_rate: 4.0e-3
    warmup_proportion: 0.128
