"""GRPO and PPO: the model answers prompts, the answers get rewards, and it learns from those.

`loop.py` shows the whole. A method is the part in which the two differ.
"""
