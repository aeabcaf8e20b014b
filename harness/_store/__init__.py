"""The run folder. It does not import torch."""
