"""Equiformer (Liao and Smidt, ICLR 2023, arXiv:2206.11990)."""
