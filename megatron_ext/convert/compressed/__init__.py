"""compressed-tensors, the format of quantized models that vLLM and transformers load."""
