"""What batch scripts call. A script can wait in the queue across an upgrade, so these names never change."""
