"""Holds a reply to a JSON schema, a regular expression, a GBNF grammar or a tool's arguments."""
