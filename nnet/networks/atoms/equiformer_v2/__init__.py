"""EquiformerV2 (Liao, Wood, Das and Smidt 2024; arXiv:2306.12059)."""
