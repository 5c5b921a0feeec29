phases:
  - max_tokens: 1536
    max_seq_length: 16
    initial_batch_size: 2
    batch_ramp_tokens: 512
    warmup_proportion: 0.4
  - max_steps: 12
    data: [/srv/stored/v2-phases/notes.jsonl]
    text_column: body
    objective: mlm
    mask_rate: 0.3
  - max_steps: 12
    learning_rate: 0.01
    lr_schedule: cosine
    warmup_proportion: 0.5
