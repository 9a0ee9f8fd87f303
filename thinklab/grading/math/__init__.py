"""The grader of maths problems."""
