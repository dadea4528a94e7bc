"""Results as words, JSON, CSV and Markdown. Nothing here measures, prints or writes."""
