# @package _group_
# A small wav2vec 2.0 from scratch. Give task.data.

hydra:
  run:
    dir: .
  output_subdir: null

common:
  user_dir: ${fairseq_ext:user_dir}
  fp16: false
  log_format: simple
  log_interval: 100

criterion:
  _name: fused_wav2vec
  infonce: true
  loss_weights: [0.1, 10]
  log_keys: [prob_perplexity, code_perplexity, temp]
  running_statistics: false

task:
  _name: audio_pretraining
  data: ???
  min_sample_size: 8000
  max_sample_size: 250000

model:
  _name: wav2vec2
  quantize_targets: true
  conv_feature_layers: "[(128, 10, 5)] + [(128, 3, 2)] * 4 + [(128, 2, 2)] * 2"
  encoder_layers: 4
  encoder_embed_dim: 256
  encoder_ffn_embed_dim: 1024
  encoder_attention_heads: 4
  final_dim: 128
  feature_grad_mult: 0.1

dataset:
  max_tokens: 1400000
  skip_invalid_size_inputs_valid_test: true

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
