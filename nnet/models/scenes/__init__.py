"""New views of a scene."""
