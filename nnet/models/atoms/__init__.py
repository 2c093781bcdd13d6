"""Tasks on atomic structures: force fields, properties and relaxed states."""
