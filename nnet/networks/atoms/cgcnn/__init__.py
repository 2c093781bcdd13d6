"""CGCNN (Xie and Grossman, Phys. Rev. Lett. 2018), as the Open Catalyst baseline has it."""
