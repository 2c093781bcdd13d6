"""GauntNet: a smooth many-body potential whose edges carry only scalars."""
