"""Radiance fields. A field gives density and colour at points, and a renderer asks it along rays."""
