"""Handles seeds, the states of generators, and the orders that torch draws from them."""
