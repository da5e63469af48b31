"""What is asked of a finished fit: its states, its fates, who drives whom, and what a perturbation does."""
