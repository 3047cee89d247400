"""Fast paths for the operators. `dispatch` imports each on first use."""
