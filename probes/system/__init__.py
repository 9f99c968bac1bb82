"""The kernel's view of the host and of a process. `root` holds proc/ and sys/."""
