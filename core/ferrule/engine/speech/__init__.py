"""Text to speech, on the scheduler and the paged cache that text runs on."""
