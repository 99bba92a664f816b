"""This package looks after all of a node's sandboxes together.

launches.py         takes a launch from its request to a live sandbox, using the next six
availability.py     says whether the node is halted, draining or cordoned
request_ids.py      makes a launch safe to retry
launch_planner.py   looks up the policy, the paths and the image, and has a plan made
admission.py        says whether there is room for one more sandbox, and keeps the queue for it
team_storage.py     sums up what each team keeps on the volume, for its quota
pool.py             keeps sandboxes that were built ahead of time
registry.py         finds, watches and finally forgets sandboxes
ended.py            holds the result of one that has ended; retention.py says which are kept
records.py          keeps those results on the volume, across a restart
output_space.py     has kept output give way when the volume runs short
usage.py            measures what sandboxes use over time, and has it stored
status.py           describes the node
trial.py            proves at start-up that the node can launch
"""
