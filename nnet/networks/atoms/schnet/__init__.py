"""SchNet (Schütt et al., NeurIPS 2017), as the Open Catalyst baseline has it."""
