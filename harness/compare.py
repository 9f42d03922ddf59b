"""Other ways to compare one output: `TensorSpec(..., is_output=True, compare=compare.ulp(2))`."""

from harness.verdict.comparators import outliers, region, top_k, ulp

__all__ = ["outliers", "region", "top_k", "ulp"]
