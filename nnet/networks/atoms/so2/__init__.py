"""What EquiformerV2 and V3 share: attention whose tensor products are SO(2) maps in each edge's frame."""
