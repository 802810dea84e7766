# DeepSeek-V3's architecture, 671B with 37B active. The layout is for 1,024 GPUs or a multiple.
extends: deepseek-v2-lite
model:
  num_layers: 61
  hidden_size: 7168
  ffn_hidden_size: 18432
  num_attention_heads: 128
  padded_vocab_size: 129280
  mtp_num_layers: 1
  mtp_loss_scaling_factor: 0.3
attention:
  q_lora_rank: 1536
  mscale: 1
  mscale_all_dim: 1
experts:
  num_experts: 256
  moe_layer_freq: "[0]*3+[1]*58"
  moe_ffn_hidden_size: 2048
  moe_shared_expert_intermediate_size: 2048
  moe_router_topk: 8
  moe_router_num_groups: 8
  moe_router_group_topk: 4
  moe_router_score_function: sigmoid
  moe_router_topk_scaling_factor: 2.5
  moe_router_enable_expert_bias: true
  moe_aux_loss_coeff: 1e-4
layout:
  tensor_model_parallel_size: 2
  sequence_parallel: true
  pipeline_model_parallel_size: 16
  decoder_first_pipeline_num_layers: 4
  decoder_last_pipeline_num_layers: 1
  expert_model_parallel_size: 64
  expert_tensor_parallel_size: 1
data:
  tokenizer_model: deepseek-ai/DeepSeek-V3
training:
  global_batch_size: 8192
  lr: 2.2e-4
  min_lr: 2.2e-5
