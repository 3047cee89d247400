"""Kernels for the operators. Dispatch imports each backend on first use, and it registers them."""
