"""The Textual app. It draws snapshots and sends commands; it measures nothing."""
