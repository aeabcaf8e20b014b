"""Start torchrun workers, send them programs and enforce every deadline."""
