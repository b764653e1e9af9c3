"""Ferrule's trainer and PyTorch with peft, behind the same few calls."""
