"""Images that lie one to a file."""
