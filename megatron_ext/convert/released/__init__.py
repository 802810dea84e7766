"""The forms in which makers publish weights: block-wise FP8, MXFP4, and beside a vision model."""
