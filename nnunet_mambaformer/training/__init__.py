"""The trainers and what they call."""
