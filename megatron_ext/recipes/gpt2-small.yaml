# GPT-2 small, 124 million parameters. One GPU or more.
model:
  num_layers: 12
  hidden_size: 768
  num_attention_heads: 12
  seq_length: 1024
  max_position_embeddings: 1024
data:
  data_path: ???
  split: 99,1,0
  tokenizer_type: HuggingFaceTokenizer
  tokenizer_model: openai-community/gpt2
training:
  bf16: true
  micro_batch_size: 8
  global_batch_size: 512
  train_iters: 20000
  lr: 6e-4
  min_lr: 6e-5
  lr_decay_style: cosine
  lr_warmup_fraction: 0.01
  weight_decay: 0.1
  adam_beta2: 0.95
  log_interval: 10
  eval_interval: 1000
  eval_iters: 10
