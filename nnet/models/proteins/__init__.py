"""Tasks on protein structures: embedding, classifying, and pre-training without labels."""
