"""The changes to torch and `multiprocessing` that make them use the bus."""
