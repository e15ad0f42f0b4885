"""A model's settings, its network, and sliding-window inference."""
