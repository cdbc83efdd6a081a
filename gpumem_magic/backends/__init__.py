"""One package for each framework. Only these packages import a framework."""
