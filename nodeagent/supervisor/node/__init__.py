"""This package looks after all of a node's sandboxes together.

launches.py         takes a launch from its request to a live sandbox, using the next five
availability.py     says whether the node is halted or draining
request_ids.py      makes a launch safe to retry
launch_planner.py   looks up the policy, the paths and the image, and has a plan made
admission.py        says whether there is room for one more sandbox
pool.py             keeps sandboxes that were built ahead of time
registry.py         finds, watches and finally forgets sandboxes
status.py           describes the node
trial.py            proves at start-up that the node can launch
"""
