"""Networks on protein structures."""
