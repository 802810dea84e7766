# Qwen2.5's 7B architecture. The layout is for 8 GPUs or a multiple.
extends: llama2-7b
model:
  num_layers: 28
  hidden_size: 3584
  ffn_hidden_size: 18944
  num_attention_heads: 28
  group_query_attention: true
  num_query_groups: 4
  add_qkv_bias: true
  norm_epsilon: 1e-6
  rotary_base: 1000000
  max_position_embeddings: 131072
  padded_vocab_size: 152064
data:
  tokenizer_model: Qwen/Qwen2.5-7B
