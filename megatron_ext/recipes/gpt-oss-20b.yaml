# gpt-oss's 20B architecture. The layout is for 16 GPUs or a multiple.
extends: llama2-7b
model:
  num_layers: 24
  hidden_size: 2880
  ffn_hidden_size: 2880
  num_attention_heads: 64
  kv_channels: 64
  group_query_attention: true
  num_query_groups: 8
  disable_bias_linear: false
  softmax_type: learnable
  window_size: 127,0
  window_attn_skip_freq: 2
  swiglu: false
  quick_geglu: true
  glu_linear_offset: 1.0
  activation_func_clamp_value: 7.0
  position_embedding_type: yarn
  rotary_base: 150000
  rotary_scaling_factor: 32
  yarn_original_max_position_embeddings: 4096
  yarn_correction_range_round_to_int: false
  max_position_embeddings: 131072
  padded_vocab_size: 201088
experts:
  num_experts: 32
  moe_ffn_hidden_size: ${ffn_hidden_size}
  moe_router_topk: 4
  moe_router_dtype: fp32
  moe_aux_loss_coeff: 1e-3
layout:
  pipeline_model_parallel_size: 2
  expert_model_parallel_size: 8
data:
  tokenizer_model: openai/gpt-oss-20b
