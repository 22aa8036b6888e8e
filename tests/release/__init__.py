"""What each release promised: its surface, and a stored file of each format, in a folder each."""
