"""The kernels that the cases in st/ test."""
