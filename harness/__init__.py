"""Test accelerator kernels against torch goldens."""
