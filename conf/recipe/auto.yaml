# @package _global_
# The planner takes `quick` for data=demo, and otherwise `full`.
recipe: auto
