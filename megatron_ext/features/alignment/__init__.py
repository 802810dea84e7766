"""The tasks after SFT: reward models and DPO from pairs, and in `online/`, GRPO and PPO.

All run inside Megatron's loop. A sample there is only a number: that of a pair, or of a rollout.
The forward step looks up its tokens, and joins a micro-batch's texts into one row without padding.
"""
