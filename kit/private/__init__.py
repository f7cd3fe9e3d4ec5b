"""Every use of a name that a library keeps private."""
