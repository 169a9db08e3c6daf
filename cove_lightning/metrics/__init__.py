"""The torchmetrics metric, and what the callback shares with it."""
