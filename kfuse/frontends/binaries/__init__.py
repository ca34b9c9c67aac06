"""The device code in what nvcc has built: fatbins, cubins, objects, shared libraries and executables."""
