"""Networks on atomic structures, one folder per architecture."""
