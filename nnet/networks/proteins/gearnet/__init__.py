"""GearNet, GearNet-Edge and GearNet-Edge-IEConv (Zhang et al., ICLR 2023)."""
