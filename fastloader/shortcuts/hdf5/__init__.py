"""Serves the reads of unchanged h5py code from C++."""
