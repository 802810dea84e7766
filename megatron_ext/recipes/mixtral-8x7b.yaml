# Mixtral's 8x7B architecture. The layout is for 32 GPUs or a multiple.
extends: llama2-7b
model:
  ffn_hidden_size: 14336
  group_query_attention: true
  num_query_groups: 8
  rotary_base: 1000000
  max_position_embeddings: 32768
experts:
  num_experts: 8
  moe_ffn_hidden_size: ${ffn_hidden_size}
  moe_router_topk: 2
  moe_aux_loss_coeff: 1e-2
layout:
  pipeline_model_parallel_size: 4
  expert_model_parallel_size: 8
data:
  tokenizer_model: mistralai/Mixtral-8x7B-v0.1
