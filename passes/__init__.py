"""One analysis or rewrite a file; `pipeline` puts them in order."""
