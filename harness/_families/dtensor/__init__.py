"""Operations on DTensors, held to the same operations on whole tensors. See docs/dtensor.md."""
