"""What the networks share that see only distances."""
