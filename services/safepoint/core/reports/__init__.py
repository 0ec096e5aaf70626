"""What a report says about runs, and how each figure is counted."""
