"""Our own decoder for common JPEGs, and the index that lets it seek. docs/jpeg.md explains both."""
