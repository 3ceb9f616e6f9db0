"""Reading the JSON that MindSpore writes."""
