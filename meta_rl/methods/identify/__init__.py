"""`identify`: estimating the task while acting, by a sum of each step's evidence."""
