"""No kernels and no fusions: every formula runs as written. Attention is then quadratic."""
