"""Posed photographs: a module per layout, read into one convention."""
