"""Radiance fields. A field gives density and colour at points, and a renderer samples it along rays."""
