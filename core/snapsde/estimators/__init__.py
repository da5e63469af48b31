"""Which objective, optimiser and start each method takes. Nothing below this reads a `Method`."""
