"""`--submit`: running as a SLURM job."""
