"""What each op's result should be, and how far a device may be from that."""
