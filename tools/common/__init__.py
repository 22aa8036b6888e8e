"""What several jobs share, such as their settings, their inputs and their workers."""
