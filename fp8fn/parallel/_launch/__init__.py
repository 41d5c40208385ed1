"""Starting ranks on this machine."""
