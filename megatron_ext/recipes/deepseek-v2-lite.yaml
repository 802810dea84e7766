# DeepSeek-V2-Lite's architecture, 16B with 2.4B active. The layout is for 8 GPUs or a multiple.
extends: llama2-7b
model:
  num_layers: 27
  hidden_size: 2048
  ffn_hidden_size: 10944
  num_attention_heads: 16
  norm_epsilon: 1e-6
  init_method_std: 0.006
  max_position_embeddings: 163840
  padded_vocab_size: 102400
attention:
  multi_latent_attention: true
  qk_layernorm: true
  kv_lora_rank: 512
  qk_head_dim: 128
  qk_pos_emb_head_dim: 64
  v_head_dim: 128
  rotary_scaling_factor: 40
  mscale: 0.707
  mscale_all_dim: 0.707
experts:
  num_experts: 64
  moe_layer_freq: "[0]+[1]*26"
  moe_ffn_hidden_size: 1408
  moe_shared_expert_intermediate_size: 2816
  moe_router_topk: 6
  moe_router_pre_softmax: true
  moe_router_dtype: fp32
  moe_router_load_balancing_type: seq_aux_loss
  moe_aux_loss_coeff: 1e-3
layout:
  expert_model_parallel_size: 8
data:
  tokenizer_model: deepseek-ai/DeepSeek-V2-Lite
