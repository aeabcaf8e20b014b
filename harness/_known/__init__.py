"""Whether a failure is new: the entries of known.toml name it, and a run on a control build decides."""
