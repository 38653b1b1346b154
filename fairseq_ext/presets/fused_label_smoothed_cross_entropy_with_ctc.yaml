# @package _group_
# Speech to text with an auxiliary CTC loss. Give task.data.

hydra:
  run:
    dir: .
  output_subdir: null

common:
  user_dir: ${fairseq_ext:user_dir}
  log_format: simple
  log_interval: 100

criterion:
  _name: fused_label_smoothed_cross_entropy_with_ctc
  label_smoothing: 0.1
  ctc_weight: 0.3
  running_statistics: false

# This task has no dataclass, so `task` names it, and every key that it reads is listed.
task:
  task: speech_to_text
  data: ???
  config_yaml: config.yaml
  max_source_positions: 6000
  max_target_positions: 1024
  train_subset: ${dataset.train_subset}
  seed: ${common.seed}

model:
  _name: s2t_transformer
  ctc_weight: ${criterion.ctc_weight}
  max_source_positions: ${task.max_source_positions}
  max_target_positions: ${task.max_target_positions}
  conv_kernel_sizes: '5,5'
  conv_channels: 256
  encoder_freezing_updates: 0
  encoder_layers: 6
  encoder_embed_dim: 256
  encoder_ffn_embed_dim: 1024
  encoder_attention_heads: 4
  encoder_normalize_before: true
  decoder_layers: 3
  decoder_embed_dim: 256
  decoder_input_dim: ${model.decoder_embed_dim}
  decoder_output_dim: ${model.decoder_embed_dim}
  decoder_ffn_embed_dim: 1024
  decoder_attention_heads: 4
  decoder_normalize_before: true
  decoder_layerdrop: 0.0
  activation_fn: relu
  dropout: 0.1
  attention_dropout: 0.1
  activation_dropout: 0.1
  quant_noise_pq: 0.0
  share_decoder_input_output_embed: false
  # The task fills these in.
  input_feat_per_channel: null
  input_channels: null
  speaker_to_id: null

dataset:
  max_tokens: 20000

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
