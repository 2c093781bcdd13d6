"""DOGSS (Yoon and Ulissi, Phys. Rev. Lett. 2020): relaxed positions from a learned network of springs."""
