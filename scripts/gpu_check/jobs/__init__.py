"""Programs that the check starts. Each reports through `processes.emit`."""
