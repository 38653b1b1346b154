# @package _group_
# Fine-tunes a wav2vec 2.0 on letters. Give task.data and model.w2v_path.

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
  _name: fused_ctc
  zero_infinity: true
  post_process: letter
  loss_terms: null
  running_statistics: false

task:
  _name: ${fairseq_ext:ctc_task}  # audio_finetuning, or what an older fairseq calls it
  data: ???
  labels: ltr
  normalize: false  # as in pre-training

model:
  _name: wav2vec_ctc
  w2v_path: ???
  apply_mask: true
  mask_prob: 0.65
  layerdrop: 0.1
  activation_dropout: 0.1
  feature_grad_mult: 0.0
  freeze_finetune_updates: 1000

dataset:
  max_tokens: 1600000
  required_batch_size_multiple: 1

checkpoint:
  save_dir: checkpoints
  no_epoch_checkpoints: true
  best_checkpoint_metric: wer

optimizer:
  _name: fused_adam
  adam_betas: (0.9, 0.98)

optimization:
  lr: [5e-5]
  max_update: 20000
  sentence_avg: true

lr_scheduler:
  _name: tri_stage
  phase_ratio: [0.1, 0.4, 0.5]
  final_lr_scale: 0.05
