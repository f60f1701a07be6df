"""Open the user's model, samples and labels."""
