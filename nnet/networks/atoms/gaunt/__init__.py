"""GauntNet: smooth many-body potentials with cheap edges."""
