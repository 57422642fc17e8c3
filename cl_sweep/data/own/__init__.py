"""stream=files: the user's own tasks."""
