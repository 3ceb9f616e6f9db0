"""What transforms become once they are mapped: the form that the planner works on."""
