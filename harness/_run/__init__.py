"""Step 3: start torchrun workers, send them programs and enforce every deadline."""
