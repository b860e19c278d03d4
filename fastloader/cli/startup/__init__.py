"""`fastloader run` puts this folder first on PYTHONPATH, so it must hold nothing else."""
