# MosaicBERT's training settings (mosaicml/examples) on a stock BERT-base, which is not its architecture.
model: base
weight_init: bert
objective: mlm
mask_rate: 0.3
eval_mask_rate: 0.15
dropout: 0.1
max_seq_length: 128
global_batch_size: 4096
max_steps: 70000
precision: bf16
optimizer: adam
bias_correction: true
learning_rate: 5.0e-4
lr_schedule: linear
final_lr_ratio: 0.02
warmup_proportion: 0.06
weight_decay: 0.02  # published as 1e-5 a step at the peak, not multiplied by the learning rate: 1e-5 / 5e-4
beta1: 0.9
beta2: 0.98
epsilon: 1.0e-6
max_grad_norm: 0
