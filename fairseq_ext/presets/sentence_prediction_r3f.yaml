# @package _group_
# A classifier on a folder from `fairseq-ext prepare`. Give task.data and task.num_classes.

hydra:
  run:
    dir: .
  output_subdir: null

common:
  user_dir: ${fairseq_ext:user_dir}
  log_format: simple
  log_interval: 100

criterion:
  _name: sentence_prediction_r3f
  classification_head_name: sentence_classification_head
  regression_target: false
  label_smoothing: 0.0
  running_statistics: false

task:
  _name: sentence_prediction
  data: ???
  num_classes: ???
  init_token: 0
  separator_token: 2
  max_positions: 256
  shorten_method: truncate

model:
  _name: roberta
  encoder_layers: 2
  encoder_embed_dim: 128
  encoder_ffn_embed_dim: 256
  encoder_attention_heads: 4

dataset:
  batch_size: 32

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
