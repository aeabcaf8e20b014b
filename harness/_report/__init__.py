"""Pages and tables built from run folders. It does not import torch."""
