# Trains in seconds on a CPU, on mock data. For real text, pass --data-path and a tokenizer.
model:
  num_layers: 2
  hidden_size: 64
  num_attention_heads: 4
  swiglu: true
  normalization: RMSNorm
  position_embedding_type: rope
  disable_bias_linear: true
  attention_dropout: 0
  hidden_dropout: 0
  seq_length: 64
  max_position_embeddings: ${seq_length}
data:
  mock_data: true
  tokenizer_type: NullTokenizer
  vocab_size: 256
  split: 90,10,0
training:
  micro_batch_size: 4
  global_batch_size: 16
  train_iters: 20
  lr: 1e-3
  no_compile: true
  log_interval: 5
  eval_iters: 2
