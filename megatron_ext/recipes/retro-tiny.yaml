# A Retro that trains in minutes on a CPU. Pass --retro-project-dir: the data, the tokenizer and
# the lengths come from there. --no-retro-add-retriever trains its GPT baseline.
model:
  num_layers: 4
  hidden_size: 128
  num_attention_heads: 4
  swiglu: true
  normalization: RMSNorm
  position_embedding_type: rope
  disable_bias_linear: true
  attention_dropout: 0
retro:
  retro_add_retriever: true
  retro_layers: [2, 4]
  retro_encoder_layers: 1
  retro_encoder_attention_dropout: 0
training:
  micro_batch_size: 8
  lr: 3e-3
  lr_decay_style: cosine
  lr_warmup_fraction: 0.1
  weight_decay: 0.1
  no_compile: true
  log_interval: 20
