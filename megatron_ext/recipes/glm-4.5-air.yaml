# GLM-4.5-Air's architecture, without its MTP depth. The layout is for 128 GPUs or a multiple.
extends: llama2-7b
model:
  num_layers: 46
  ffn_hidden_size: 10944
  num_attention_heads: 96
  kv_channels: 128
  group_query_attention: true
  num_query_groups: 8
  add_qkv_bias: true
  rotary_base: 1000000
  rotary_percent: 0.5
  max_position_embeddings: 131072
  padded_vocab_size: 151552
experts:
  num_experts: 128
  moe_layer_freq: "[0]+[1]*45"
  moe_ffn_hidden_size: 1408
  moe_shared_expert_intermediate_size: 1408
  moe_router_topk: 8
  moe_router_score_function: sigmoid
  moe_router_enable_expert_bias: true
  moe_router_dtype: fp32
  moe_router_load_balancing_type: seq_aux_loss
  moe_aux_loss_coeff: 1e-4
layout:
  pipeline_model_parallel_size: 8
  decoder_first_pipeline_num_layers: 5
  decoder_last_pipeline_num_layers: 5
  expert_model_parallel_size: 16
data:
  tokenizer_model: zai-org/GLM-4.5-Air
