"""The parts of a fit to points: the validation split, the base mixture and the kernel estimate."""
