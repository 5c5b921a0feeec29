# ModernBERT-base (Warner et al., 2024). docs/recipes.md says what differs from the publication.
model: modern-base
weight_init: bert
objective: mlm
vocab_size: 50368
mask_rate: 0.3
eval_mask_rate: 0.15
precision: bf16
optimizer: stable-adamw
beta1: 0.9
beta2: 0.98
epsilon: 1.0e-6
max_grad_norm: 0
weight_decay: 0.0125  # published as 1e-5, which their optimizer divides by the first phase's peak in every phase
phases:
  - max_tokens: 1719B
    max_seq_length: 1024
    global_rope_theta: 10000
    local_rope_theta: 10000
    initial_batch_size: 768
    global_batch_size: 4608
    batch_ramp_tokens: 50B
    learning_rate: 8.0e-4
    lr_schedule: constant
    warmup_tokens: 3B
  - max_tokens: 250B
    max_seq_length: 8192
    global_rope_theta: 160000
    global_batch_size: 576
    learning_rate: 3.0e-4
    lr_schedule: constant
  - max_tokens: 50B
    max_seq_length: 8192
    global_batch_size: 576
    learning_rate: 3.0e-4
    lr_schedule: wsd
    decay_proportion: 1
    decay_shape: 1-sqrt
    final_lr_ratio: 0.001
