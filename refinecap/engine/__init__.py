"""Runs any model fast: packing, the KV cache, fused kernels, compilation and data loading."""
