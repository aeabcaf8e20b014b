"""Step 7: pages and tables built from run folders. It does not import torch."""
