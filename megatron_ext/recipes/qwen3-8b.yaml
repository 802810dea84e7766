# Qwen3's 8B architecture. The layout is for 8 GPUs or a multiple.
extends: llama2-7b
model:
  num_layers: 36
  ffn_hidden_size: 12288
  group_query_attention: true
  num_query_groups: 8
  qk_layernorm: true
  norm_epsilon: 1e-6
  rotary_base: 1000000
  max_position_embeddings: 40960
  padded_vocab_size: 151936
layout:
  tensor_model_parallel_size: 2
  sequence_parallel: true
data:
  tokenizer_model: Qwen/Qwen3-8B
