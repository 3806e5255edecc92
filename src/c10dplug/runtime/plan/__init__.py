"""A call as steps: validation, staging and fusion. Nothing here knows of threads."""
