"""EquiformerV3 (Liao, Smidt and co-authors; arXiv:2604.09130)."""
