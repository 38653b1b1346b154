# @package _group_
# A small HuBERT from scratch. Give task.data, and the labels per second as model.label_rate.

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
  _name: fused_hubert
  pred_masked_weight: 1.0
  pred_nomask_weight: 0.0
  loss_weights: [10]
  running_statistics: false

task:
  _name: hubert_pretraining
  data: ???
  labels: [km]
  label_rate: ${model.label_rate}
  min_sample_size: 8000
  max_sample_size: 250000

model:
  _name: hubert
  label_rate: ???
  mask_prob: 0.8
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
