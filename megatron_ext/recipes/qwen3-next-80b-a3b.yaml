# Qwen3-Next's 80B-A3B architecture, without its MTP depth. The layout is for 64 GPUs or a multiple.
extends: llama2-7b
model:
  num_layers: 48
  hidden_size: 2048
  ffn_hidden_size: 5120
  num_attention_heads: 16
  kv_channels: 256
  group_query_attention: true
  num_query_groups: 2
  qk_layernorm: true
  attention_output_gate: true
  apply_layernorm_1p: true
  norm_epsilon: 1e-6
  rotary_base: 10000000
  rotary_percent: 0.25
  max_position_embeddings: 262144
  padded_vocab_size: 151936
gated_delta_layers:
  experimental_attention_variant: gdn
  linear_attention_freq: 4
  linear_conv_kernel_dim: 4
  linear_key_head_dim: 128
  linear_value_head_dim: 128
  linear_num_key_heads: 16
  linear_num_value_heads: 32
  plain_delta_norm: true
experts:
  num_experts: 512
  moe_ffn_hidden_size: 512
  moe_router_topk: 10
  moe_router_dtype: fp32
  moe_shared_expert_intermediate_size: 512
  moe_shared_expert_gate: true
  moe_aux_loss_coeff: 1e-3
layout:
  pipeline_model_parallel_size: 4
  expert_model_parallel_size: 16
data:
  tokenizer_model: Qwen/Qwen3-Next-80B-A3B-Instruct
