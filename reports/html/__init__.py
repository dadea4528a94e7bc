"""Results as one self-contained page. Import it only to make one: it loads jinja2."""
