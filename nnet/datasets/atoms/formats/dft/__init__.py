"""The output of electronic-structure codes, also of calculations that crashed or still run."""
