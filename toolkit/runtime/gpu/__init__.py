"""CUDA driver calls, buffers, uploads and kernels."""
