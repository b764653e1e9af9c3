"""Splits a reply into reasoning, answer and tool calls while it is being written."""
