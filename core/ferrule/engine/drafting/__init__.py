"""Speculation: drafters guess the next tokens, and a step checks them all at once."""
