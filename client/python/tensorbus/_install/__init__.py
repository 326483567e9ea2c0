"""The changes to `multiprocessing` that make it use the bus."""
