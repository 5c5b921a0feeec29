# Ettin's encoder of 17M parameters (Weller et al., 2025). docs/recipes.md says what differs from the publication.
# Its batches are 4,608 sequences that are not packed, and far shorter than the limit. Our samples are packed, so these
# batches hold as many tokens as those did: about 600,000, 100,000 and 20,000 steps. Its loader ramps only packed batches.
model: modern-17m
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
weight_decay: 0.1  # published as 3e-4, which their optimizer divides by the first phase's peak in every phase
phases:
  - max_tokens: 1700B
    max_seq_length: 1024
    global_rope_theta: 10000
    local_rope_theta: 10000
    global_batch_size: 2768
    learning_rate: 3.0e-3
    lr_schedule: constant
    warmup_tokens: 4B
  - max_tokens: 250B
    max_seq_length: 7999
    global_batch_size: 312
    global_rope_theta: 160000
    learning_rate: 3.0e-3
    lr_schedule: wsd
    decay_proportion: 1
    decay_shape: 1-sqrt
    final_lr_ratio: 0.5
  - max_tokens: 50B
    max_seq_length: 7999
    global_batch_size: 312
    local_rope_theta: 160000
    mask_rate: 0.15
    learning_rate: 1.5e-3
    lr_schedule: wsd
    decay_proportion: 1
    decay_shape: 1-sqrt
    final_lr_ratio: 0.04
