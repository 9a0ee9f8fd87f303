"""A report's content, and a writer for each format."""
