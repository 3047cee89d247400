"""Trains every row with every seed, and reports the table that compares them."""
