"""The only code that touches Textual's private parts."""
