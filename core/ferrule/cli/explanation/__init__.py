"""What `ferrule explain` works out, and its three forms: text, a page and a trace."""
