# Llama 2's 7B architecture. The layout is for 8 GPUs or a multiple.
model:
  num_layers: 32
  hidden_size: 4096
  ffn_hidden_size: 11008
  num_attention_heads: 32
  swiglu: true
  normalization: RMSNorm
  position_embedding_type: rope
  disable_bias_linear: true
  untie_embeddings_and_output_weights: true
  attention_dropout: 0
  hidden_dropout: 0
  seq_length: 4096
  max_position_embeddings: 4096
layout:
  use_distributed_optimizer: true
  overlap_grad_reduce: true
  overlap_param_gather: true
data:
  data_path: ???
  split: 99,1,0
  tokenizer_type: HuggingFaceTokenizer
  tokenizer_model: meta-llama/Llama-2-7b-hf
training:
  bf16: true
  micro_batch_size: 1
  global_batch_size: 1024
  train_iters: 100000
  lr: 3e-4
  min_lr: 3e-5
  lr_decay_style: cosine
  lr_warmup_fraction: 0.01
  weight_decay: 0.1
  adam_beta2: 0.95
  log_interval: 10
  eval_interval: 1000
  eval_iters: 10
