"""The larger commands: the demo, the doctor and the pull request gate."""
