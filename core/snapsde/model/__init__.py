"""What the user states: the terms of the equation, and how its particles are observed."""
