"""The processes of a run, and the collectives between them."""
