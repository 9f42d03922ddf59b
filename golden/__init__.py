"""Torch references: plain functions that import neither the harness nor the kernels."""
