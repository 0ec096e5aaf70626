"""A run as a person reads it: who said what, with the calls, reviews and crashes in their place."""

from safepoint.apps.console.story.reading import Story, read_story, story_of, withholding_for

__all__ = ["Story", "read_story", "story_of", "withholding_for"]
