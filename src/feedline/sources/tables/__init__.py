"""Images that a table lists, with its other columns."""
