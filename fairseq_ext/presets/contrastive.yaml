# @package _group_
# The dual encoder of examples/contrastive. Give task.data; for your own model, common.user_dir too.

hydra:
  run:
    dir: .
  output_subdir: null

common:
  user_dir: ${fairseq_ext:user_dir}/../examples/contrastive
  log_format: simple
  log_interval: 100

criterion:
  _name: contrastive
  contrastive_loss: clip
  gradient_cache_size: 0
  running_statistics: false

task:
  _name: translation
  data: ???

model:
  _name: dual_encoder
  embed_dim: 128
  dropout: 0.1
  contrastive_loss: ${criterion.contrastive_loss}

dataset:
  batch_size: 512

checkpoint:
  save_dir: checkpoints
  no_epoch_checkpoints: true

optimizer:
  _name: fused_adam
  adam_betas: (0.9, 0.98)

optimization:
  lr: [2e-2]
  max_update: 1000

lr_scheduler:
  _name: inverse_sqrt
  warmup_updates: 100
