from gpu_kit import gpu  # noqa: F401
