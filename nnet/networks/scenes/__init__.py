"""Networks for scenes. A field gives geometry and colour at points, and a renderer asks it along rays."""
