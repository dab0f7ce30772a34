"""Arrays on several devices and in several processes."""
