"""A batch's way into the ring (in a worker) and out of it (in the consumer)."""
