"""A drop-in replacement for `torch.utils.data.DataLoader`: the same batches, much sooner."""
