"""Step 5: the run folder. It does not import torch."""
