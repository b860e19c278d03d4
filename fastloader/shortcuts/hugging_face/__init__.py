"""Makes the batches of Hugging Face's datasets and collators straight from Arrow's buffers."""
