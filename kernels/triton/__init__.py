"""Attention kernels in Triton. Each writes into tensors that its caller owns, so that the harness can guard them."""
