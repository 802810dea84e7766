# Llama 3's 8B architecture. The layout is for 8 GPUs or a multiple.
extends: llama2-7b
model:
  ffn_hidden_size: 14336
  group_query_attention: true
  num_query_groups: 8
  rotary_base: 500000
  seq_length: 8192
  max_position_embeddings: 8192
layout:
  tensor_model_parallel_size: 2
  sequence_parallel: true
data:
  tokenizer_model: meta-llama/Meta-Llama-3-8B
training:
  global_batch_size: 512
