phases:
  - max_steps: 3
    initial_batch_size: 2
  - max_steps: 5
    objective: mlm
    mask_rate: 0.4
    final_mask_rate: 0.2
    max_seq_length: 24
    data_temperature: 2
  - max_steps: 4
    data_weights: [1, 3]
    lr_schedule: wsd
    decay_proportion: 1
    decay_shape: 1-sqrt
