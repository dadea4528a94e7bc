"""The screens and dialogs, with their keys."""
