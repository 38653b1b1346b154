# @package _group_
# A small RoBERTa from scratch. Give task.data.

hydra:
  run:
    dir: .
  output_subdir: null

common:
  user_dir: ${fairseq_ext:user_dir}
  log_format: simple
  log_interval: 100

criterion:
  _name: fused_masked_lm
  running_statistics: false

task:
  _name: masked_lm
  data: ???
  sample_break_mode: complete
  tokens_per_sample: 256

model:
  _name: roberta
  max_positions: ${task.tokens_per_sample}
  encoder_layers: 3
  encoder_embed_dim: 256
  encoder_ffn_embed_dim: 1024
  encoder_attention_heads: 4

dataset:
  max_tokens: 4096

checkpoint:
  save_dir: checkpoints
  no_epoch_checkpoints: true

optimizer:
  _name: fused_adam
  adam_betas: (0.9, 0.98)

optimization:
  lr: [5e-4]
  max_update: 20000

lr_scheduler:
  _name: inverse_sqrt
  warmup_updates: 1000
