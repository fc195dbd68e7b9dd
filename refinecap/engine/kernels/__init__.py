"""Fused numba CPU kernels for operations where PyTorch makes many passes over memory.

They take float32, or bfloat16 viewed as uint16, and compute in float32. No reduction depends on
the thread count. The equivalent PyTorch code, which GPUs compile, is in fused.py and logits.py.
"""
