"""What a search stores in its workdir, so that it can resume. See docs/contributing/stored-layouts.md."""
