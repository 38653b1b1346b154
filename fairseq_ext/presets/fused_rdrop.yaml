# @package _group_
# Translation with R-Drop. Give task.data.

hydra:
  run:
    dir: .
  output_subdir: null

common:
  user_dir: ${fairseq_ext:user_dir}
  log_format: simple
  log_interval: 100

criterion:
  _name: fused_rdrop
  label_smoothing: 0.1
  running_statistics: false

task:
  _name: translation
  data: ???

model:
  _name: transformer
  encoder_layers: 3
  encoder_embed_dim: 256
  encoder_ffn_embed_dim: 1024
  decoder_layers: 3
  decoder_embed_dim: 256
  decoder_input_dim: ${model.decoder_embed_dim}
  decoder_output_dim: ${model.decoder_embed_dim}
  decoder_ffn_embed_dim: 1024
  dropout: 0.1
  share_decoder_input_output_embed: true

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
