"""What runs inside torchrun. It imports only torch and the standard library."""
